"""Bytes on serial lines: the port, and one module for each protocol."""
