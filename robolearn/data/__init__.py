"""Experience, replay and checkpoints, in memory and on disk."""
