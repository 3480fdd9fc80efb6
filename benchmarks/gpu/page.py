"""Rewrites the table of docs/gpu.md from offline compilation, with no GPU: python -m benchmarks.gpu.page"""

import math

import triton

from benchmarks.gpu import offline
from benchmarks.gpu.probes import PROBES
from benchmarks.native import ROOT
from fastreg.bench.report import markdown

PAGE = ROOT / "docs" / "gpu.md"
MARKER = "<!-- `python -m benchmarks.gpu.page` writes the rest of this page. -->"


def rows(probe):
    """One for each launch."""
    for i, launch in enumerate(offline.launches(probe, "sm_90")):
        code, elements = offline.read_code(launch.compiled), offline.elements_per_thread(launch)
        moved = sum(tensor.nbytes for tensor in launch.tensors if tensor is not None)
        yield {
            "Work": "" if i else str(probe),
            "Kernel": launch.compiled.name.removeprefix("fastreg_"),
            "Bytes": f"{moved / math.prod(probe.shape):.2f}",
            "Instructions": f"{code.instructions / elements:.1f}" if elements else "",
            "Widest access": str(max(code.loads + code.stores)),
            "Registers": str(code.registers),
        }


def page(probes=PROBES):
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    table = markdown([row for probe in probes for row in rows(probe)])
    return f"{introduction}{MARKER}\n\nCompiled for sm_90 by Triton {triton.__version__}.\n\n{table}\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
