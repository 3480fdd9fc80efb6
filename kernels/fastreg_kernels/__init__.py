"""fastreg's kernels. `cpu` (Numba) and `gpu` (Triton) have the same modules and launcher signatures."""
