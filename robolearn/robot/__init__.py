"""The robot process: it owns the clock and the hardware."""
