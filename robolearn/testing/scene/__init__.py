"""A MuJoCo world for the emulated SO-101."""
