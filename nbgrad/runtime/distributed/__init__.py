"""Runs one schedule on several devices at once."""
