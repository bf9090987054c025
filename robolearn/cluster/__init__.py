"""Runs the services together, on this machine or on Ray, under one supervisor."""
