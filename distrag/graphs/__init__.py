"""The graph-optimisation plugin, and all else that imports dask-awkward."""
