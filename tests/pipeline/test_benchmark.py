import json
from pathlib import Path

import pytest

import fastreg


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_the_end_to_end_benchmark_runs():
    pytest.importorskip("torchvision")
    from benchmarks import training

    with fastreg.backend("torch"):  # other tests cover the kernels, which would have to compile for bfloat16
        training.main(["--data", "sample", "--steps", "1", "--seconds", "0", "--default-malloc", "--out", "speed.json"])
    step_ms = json.loads(Path("speed.json").read_text())["step_ms"]
    assert {"fastreg, float32", "tuned stock, float32", "usual stock, 2 workers"} <= step_ms.keys()
