"""The Dask side: the graph-optimisation plugin, tree reductions and clusters."""
