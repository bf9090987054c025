"""The policy server: it answers each step, then forwards it to the learner."""
