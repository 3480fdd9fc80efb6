"""What a release stored opens in every later version."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import fastreg
from fastreg.cli import main
from fastreg.pipeline import ablation, data, scoring, used_files
from fastreg.pipeline.folder import RunFolder
from fastreg.pipeline.settings import Settings


def holding(name):
    releases = [path.parent for path in sorted(Path(__file__).parent.glob(f"[0-9]*/{name}"))]
    assert releases
    return pytest.mark.parametrize("release", releases, ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def _no_kernels():
    with fastreg.backend("torch"):  # no file depends on the backend, and kernels take long to compile
        yield


def read(path):
    return json.loads(path.read_bytes())


@holding("checkpoint.pt")
def test_a_checkpoint_resumes_and_a_finished_run_is_reported(release, tmp_path, capsys):
    shutil.copy(release / "checkpoint.pt", tmp_path)
    resume = ["train", "--resume", "--out", str(tmp_path), "--data", str(release / "images.npz"), "--device", "cpu"]
    assert main(resume) == 0
    before, after = torch.load(release / "checkpoint.pt"), torch.load(tmp_path / "checkpoint.pt")
    first, _ = after["history"]
    assert [first] == before["history"]
    assert after["stopper"]["errors"][:1] == before["stopper"]["errors"]
    assert after["model"]["norm1.num_batches_tracked"] == 2 * before["model"]["norm1.num_batches_tracked"] > 0
    assert after["optimizers"][1]["state"][0]["step"] == 2 * before["optimizers"][1]["state"][0]["step"]
    stored = read(release / "metrics.json")
    assert after["settings"]["flip"] == stored["settings"].get("flip", True)
    assert stored.keys() <= read(tmp_path / "metrics.json").keys()

    shutil.copy(release / "metrics.json", tmp_path)
    capsys.readouterr()
    assert main(resume) == 0
    assert f"test loss {stored['test_loss']:.4f}" in capsys.readouterr().out


@holding("metrics.json")
def test_a_run_loads_and_predicts(release, tmp_path, capsys):
    metrics, model = read(release / "metrics.json"), fastreg.pipeline.load(release)
    with np.load(release / "images.npz") as arrays:
        test = data.load(str(release / "images.npz")).test._replace(images=torch.from_numpy(arrays["x_test"][:, None]))
    scores = scoring.score(model, test, "test", 8)
    assert scores == pytest.approx({key: metrics[key] for key in scores}, rel=1e-4)
    assert model.classes == metrics["data"].get("class_names", ["0", "1", "2"])

    Image.fromarray(test.images[0, 0].numpy()).save(path := str(tmp_path / "first.png"))
    assert main(["predict", str(release), path, "--device", "cpu"]) == 0
    printed_path, name, probability = capsys.readouterr().out.split("\t")
    expected = model(test.images[:1])[0].softmax(0).detach()
    assert (printed_path, name) == (path, model.classes[expected.argmax()])
    assert float(probability) == pytest.approx(float(expected.max()), abs=1e-4)


@holding("metrics.json")
def test_a_run_is_evaluated_on_the_test_set_that_it_had(release, tmp_path):
    assert main(["evaluate", str(release), "--data", str(release / "images.npz"), "--out", str(tmp_path)]) == 0
    metrics, report = read(release / "metrics.json"), read(tmp_path / "report.json")["report"]
    assert (report["accuracy"], report["images"]) == (metrics["test_accuracy"], metrics["data"]["test_images"])
    assert report["loss"] == pytest.approx(metrics["test_loss"], rel=1e-4)


@holding("split.csv")
def test_a_runs_list_of_files_tells_which_were_held_out(release):
    test, learned = used_files.read(RunFolder(release))
    assert (test.total(), len(learned)) == (14, 6)


@holding("ablation.json")
def test_an_ablation_gives_its_settings_and_its_table(release):
    results = read(release / "ablation.json")
    assert Settings(**results["settings"] | results["variants"]["dropout"]).dropout == 0.5
    for (run,) in results["runs"].values():
        assert float(ablation.summarise([run])["Loss"]) == round(run["validation_loss"], 3)


@holding("modules.pt")
def test_pickled_modules_predict_and_train(release):
    pytest.importorskip("torchvision")  # the model has one of its Sequential subclasses
    stored = torch.load(release / "modules.pt", weights_only=False)
    model, images = stored["model"], stored["images"]
    assert_close(model(images), stored["logits"], rtol=1e-4, atol=1e-4)
    assert_close(fastreg.activity_loss(model), stored["activity"], rtol=1e-4, atol=0)
    assert model[1].forward.__func__ is fastreg.nn.Sequential.forward

    model.train()(images).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    features = torch.ones(1, model[-1].in_features)
    assert not torch.equal(model[-1](features), model[-1](features)), "the weight noise is lost"
    for mixer in stored["mixers"]:
        mixed, targets = mixer(images, torch.arange(len(images)) % 3)
        assert not torch.equal(mixed, images.float())
        assert_close(targets.sum(1), torch.ones(len(images)))


@holding("library_modules.pt")
def test_pickled_layers_of_other_libraries_give_their_results(release):
    pytest.importorskip("timm"), pytest.importorskip("transformers")
    for layer, x, expected in torch.load(release / "library_modules.pt", weights_only=False):
        assert_close(layer(x), expected)
        assert_close(copy.deepcopy(layer)(x), expected)
        assert b"fastreg" not in pickle.dumps(fastreg.revert(layer))


@holding("early_stopping.pt")
def test_early_stopping_goes_on_where_it_was(release):
    stopper, model = fastreg.EarlyStopping(patience=2), torch.nn.Linear(1, 1, bias=False)
    stopper.load_state_dict(torch.load(release / "early_stopping.pt"))
    assert stopper.step(0.3)
    stopper.restore(model)
    assert (stopper.best, stopper.best_epoch, model.weight.item()) == (0.25, 1, 1)
