"""distrag's plugins for Dask's scheduler and workers."""
