"""Metrics, events and diagnostics of a run, with its plots, terminal display and dashboard."""
