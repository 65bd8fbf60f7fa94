"""Sinks: the kinds of result that kernels write."""
