"""Files in a Dask graph: `read`, `persist`, the readers that stand in for other libraries', and the tasks that scan."""
