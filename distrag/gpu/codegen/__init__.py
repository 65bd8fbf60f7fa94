"""Writes and compiles the GPU's kernels. It needs no GPU and no driver."""
