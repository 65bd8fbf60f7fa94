"""`distrag.random` on dask-awkward collections."""
