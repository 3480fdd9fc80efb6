"""fastreg's kernels. `cpu` (Numba) and `gpu` (Triton) have the same modules and launcher signatures."""

from fastreg_kernels import sources as sources  # before any other module, whose file it has to see first
