"""Builds and runs the yardsticks in csrc/."""

import os
import subprocess
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]


def build(name, folder, *flags):
    target = Path(folder) / name
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++20", *flags, ROOT / "csrc" / f"{name}.cpp", "-o", target], check=True)
    return target


def probe_ceiling(sizes=tuple(2**power for power in range(19, 30))):
    """GB/s on torch's number of threads, by the size of the working set."""
    with tempfile.TemporaryDirectory() as folder:
        probe = build("bandwidth", folder, "-O2", "-march=native", "-pthread")
        lines = subprocess.check_output([probe, *map(str, (torch.get_num_threads(), *sizes))], text=True).split()
    return {int(size): float(rate) for size, rate in (line.split(":") for line in lines)}
