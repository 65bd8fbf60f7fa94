"""What the user sees: plans and reports as HTML, and the progress bar. It knows nothing of Dask's graphs."""
