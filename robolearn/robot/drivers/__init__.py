"""Drivers for hardware robots, one module for each device, and the parts that they share."""
