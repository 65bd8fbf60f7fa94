"""Checks, as a graph runs, what could not be known when it was built."""
