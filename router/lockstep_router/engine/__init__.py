"""Turns token requests into tokens: scheduling, pages, the step loop and the self-audit."""
