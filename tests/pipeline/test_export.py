import json
from pathlib import Path

import numpy as np
import pytest
import torch

import fastreg
from fastreg.cli import main
from fastreg.pipeline import export
from tests.pipeline.toy import ROOT, toy_arrays

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


@pytest.mark.parametrize(
    ("flags", "stored"),
    [("--recipe reference", lambda x: x), ("--recipe fast --flip", lambda x: x.astype(np.float32) + 29_500)],
)
def test_the_exported_model_gives_the_runs_score_without_fastreg(train, toy, flags, stored):
    arrays = toy_arrays((16, 18))
    arrays |= {key: stored(arrays[key]) for key in ("x_train", "x_test")}
    names = np.array(["a", 'b"', "赤"])
    np.savez("toy.npz", **arrays | {key: names[arrays[key]] for key in ("y_train", "y_test")})
    run = train(*toy, *flags.split(), "--impl", "torch")
    assert main(["export", str(run.path), "model.onnx"]) == 0

    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == names.tolist()
    (logits,) = session.run(["logits"], {"images": arrays["x_test"][:, None]})
    loss = torch.nn.functional.cross_entropy(torch.from_numpy(logits), torch.from_numpy(arrays["y_test"]).long())
    assert float(loss) == pytest.approx(run.metrics["test_loss"], rel=1e-3)
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()


def test_a_file_that_disagrees_with_torch_is_not_written(refused, monkeypatch):
    as_onnx = export._as_onnx

    def then_changed(model):
        content = as_onnx(model)
        model.network.logits.bias += 0.1
        return content

    monkeypatch.setattr(export, "_as_onnx", then_changed)
    with fastreg.backend("torch"):
        assert "differ from torch's by 0.1" in refused("export", ROOT / "tests/stored/0.1.0", "model.onnx")
    assert not list(Path().iterdir())
    assert "has to end in .onnx" in refused("export", ROOT / "tests/stored/0.1.0", "weights.pt")
