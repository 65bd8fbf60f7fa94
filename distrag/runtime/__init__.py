"""Runs routines on a device, and `fuse`, which traces a function and runs it. Knows no Dask graph."""
