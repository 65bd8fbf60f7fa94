"""Tasks, tree reductions and clusters. Knows no dask-awkward."""
