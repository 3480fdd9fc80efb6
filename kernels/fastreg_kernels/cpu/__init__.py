"""Numba kernels, run on torch's thread pool."""
