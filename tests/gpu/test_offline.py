"""The real launches behind the public API, compiled for four GPUs. The interpreter rules that out in this process."""

import os
import subprocess
import sys

import pytest

from benchmarks.native import ROOT

pytest.importorskip("triton")


@pytest.mark.parametrize("targets", ["sm_90", "sm_80 sm_100 gfx942"])
def test_machine_code(targets):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "tests.gpu.proofs", *targets.split()]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
