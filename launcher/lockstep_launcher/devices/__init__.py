"""Finds the accelerators, and chooses the back end."""
