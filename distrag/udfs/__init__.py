"""Users' functions of numbers, compiled by Numba and linked into kernels. Numba is imported when one is first used."""
