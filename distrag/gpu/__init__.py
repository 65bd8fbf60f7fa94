"""Runs kernels on an NVIDIA GPU. Only `runtime` needs CuPy and a driver."""
