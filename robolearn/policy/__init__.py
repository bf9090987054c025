"""Runs a trained policy without torch: for the server, evaluation and the reward classifier."""
