"""Runs kernels on an NVIDIA GPU. Only `probe`, `sources` and `nvrtc` can be imported without one."""
