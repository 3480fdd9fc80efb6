"""Torch's own thread pool, through its stable C interface.

Numba's pools load a second OpenMP runtime, reset `torch.set_num_threads` and do not survive a fork.
"""

import ctypes
import sys
from pathlib import Path

import torch

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")

_parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _LIBRARY)).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]


def parallel_for(tasks: int, grain: int, address: int, arguments: bytes) -> None:
    """Call the C function at `address` with (begin, end, arguments) on shares of at least `grain` tasks."""
    if _parallel_for(0, tasks, grain, address, arguments):
        raise RuntimeError("torch_parallel_for failed")
