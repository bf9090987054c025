"""Specs, steps, interfaces, clocks, settings and errors: what every process shares."""
