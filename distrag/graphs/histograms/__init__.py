"""Lazy histograms that are filled from dask-awkward collections."""
