"""Whether this process can run the CPU kernels. Importing this module cannot fail."""

import functools
import importlib


@functools.cache
def obstacle() -> str | None:
    """Why the CPU kernels cannot run in this process, or None if they can."""
    try:
        if importlib.import_module("numba").config.DISABLE_JIT:
            return "NUMBA_DISABLE_JIT is set"
        importlib.import_module("fastreg_kernels.cpu.staging")
    except Exception as error:  # a Numba that does not suit NumPy or LLVM fails with errors of many types
        return f"Numba cannot be imported ({type(error).__name__}: {error})"
    try:
        importlib.import_module("fastreg_kernels.cpu.threads")
    except (OSError, AttributeError) as error:
        return f"torch_parallel_for was not found in torch's library ({error})"
    return None
