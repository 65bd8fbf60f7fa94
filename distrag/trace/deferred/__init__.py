"""Deferred execution: a function's operations are recorded as it runs, and computed when their values are needed."""
