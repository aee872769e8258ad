"""Checks on a fit, each of which says in plain words what it found and what to try."""
