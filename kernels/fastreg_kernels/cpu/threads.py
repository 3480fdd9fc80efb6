"""Torch's own thread pool, through its stable C interface.

Numba's pools load a second OpenMP runtime, reset `torch.set_num_threads` and do not survive a fork.
"""

import ctypes
import sys

from fastreg_kernels.torch_internals import extension_file

# Torch has loaded its library, from a folder that depends on who packaged it. Windows finds a loaded library by its
# name. Elsewhere, a lookup in torch's extension module also searches the libraries that it links.
_LIBRARY = "torch_cpu.dll" if sys.platform == "win32" else extension_file()

# (begin, end, grain, address, arguments) calls the C function at `address` with (begin, end, arguments) on shares of at
# least `grain` tasks. It returns 0 unless it failed.
parallel_for = ctypes.CDLL(_LIBRARY).torch_parallel_for
parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]
