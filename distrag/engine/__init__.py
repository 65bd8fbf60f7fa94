"""Runs a query over chunks: feeding, scanning, halving, merging and reporting. Knows no Dask."""
