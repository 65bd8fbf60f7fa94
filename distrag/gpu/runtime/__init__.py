"""Loads and launches kernels on a GPU, and manages its memory."""
