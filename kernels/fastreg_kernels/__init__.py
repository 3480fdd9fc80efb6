"""fastreg's kernels. `cpu` (Numba) and `gpu` (Triton) have the same modules and launcher signatures."""

from fastreg_kernels import sources as sources  # first, so that it stamps the other files before they are imported
