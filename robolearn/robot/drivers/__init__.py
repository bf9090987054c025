"""The physical robots that need no code, one module each, and what they share."""
