"""The learner: it stores experience, trains and publishes weights."""
