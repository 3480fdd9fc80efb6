import importlib.util
import re

from tests.compat.processes import finish, start


def test_pytorchs_own_samples():
    backends = ["numba", *["triton"] * bool(importlib.util.find_spec("triton"))]
    output = finish(start("-m", "tests.compat.samples", "--common", *backends))
    counts = [int(count) for count in re.findall(r": (\d+) samples", output)]
    assert len(counts) == 4 * len(backends) and min(counts) >= 4, output
