"""A person at the controls."""
