"""What users run beside training: set-up, recording, reward fitting, evaluation and benchmarks."""
