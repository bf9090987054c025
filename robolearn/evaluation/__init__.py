"""Measuring a policy on a robot, with nothing stored for training."""
