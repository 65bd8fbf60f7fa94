"""Reducers and statistics over all partitions."""
