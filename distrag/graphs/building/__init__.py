"""Builds the graphs for calls on dask-awkward collections while distrag is enabled, with eager Awkward's meaning."""
