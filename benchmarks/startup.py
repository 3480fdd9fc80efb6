"""What fastreg costs before the first step, in fresh processes: python -m benchmarks.startup"""

import os
import statistics
import subprocess
import sys
import tempfile

LAYERS = {
    "Dropout": "nn.Dropout()",
    "BatchNorm2d": "nn.BatchNorm2d(8)",
    "norm > relu > dropout > pool": "nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.MaxPool2d(2))",
}
PROCESS = """
import time, torch
x = torch.randn(4, 8, 16, 16, requires_grad=True)
x.sum().backward()
start = time.perf_counter()
from fastreg import nn
imported = time.perf_counter()
{layer}(x).sum().backward()
print(imported - start, time.perf_counter() - imported)
"""


def _times(layer, cache):
    command, environment = [sys.executable, "-c", PROCESS.format(layer=layer)], {"FASTREG_CACHE_DIR": cache}
    return [float(text) for text in subprocess.check_output(command, env=os.environ | environment).split()]


def main():
    imports = []
    print("| First forward and backward of | Empty cache | A later process |\n|---|---|---|")
    for name, layer in LAYERS.items():
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = _times(layer, cache), _times(layer, cache)
        imports += [cold[0], warm[0]]
        print(f"| {name} | {cold[1]:.1f} s | {warm[1]:.2f} s |", flush=True)
    print(f"\nImporting fastreg after torch: {statistics.median(imports) * 1e3:.0f} ms (median of {len(imports)})")


if __name__ == "__main__":
    main()
