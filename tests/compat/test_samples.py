import importlib.util
import re
from pathlib import Path

from tests.compat.processes import finish, start


def test_pytorchs_own_samples():
    backends = ["numba", *["triton"] * bool(importlib.util.find_spec("triton"))]
    output = finish(start(Path(__file__).with_name("samples.py"), *backends))
    counts = [int(count) for count in re.findall(r": (\d+) samples", output)]
    assert len(counts) == 4 * len(backends) and min(counts) >= 8, output
