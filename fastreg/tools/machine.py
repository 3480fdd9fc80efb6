"""The versions and the processor that a result depends on."""

import importlib.util
import platform
import re
from pathlib import Path

import torch


def versions() -> dict[str, str]:
    """The versions of Python, fastreg, torch and the kernels' compilers that are installed."""
    compilers = filter(importlib.util.find_spec, ("numba", "triton"))
    found = {name: importlib.import_module(name).__version__ for name in ("fastreg", *compilers)}
    return {"python": platform.python_version(), "fastreg": found["fastreg"], "torch": str(torch.__version__)} | found


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return found[1].strip() if found else platform.processor() or platform.machine()
