"""Measurements of a whole server. Each subcommand is one function."""
