"""Everything that measures the Triton kernels, with a GPU or without one."""
