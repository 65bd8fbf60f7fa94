"""Files in a Dask graph: `read`, `persist`, and the readers that stand in for other libraries'."""
