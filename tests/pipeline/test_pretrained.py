import sys
from pathlib import Path

import pytest
import torch

import fastreg
from fastreg.cli import main
from fastreg.fusion.compile import compile_backend
from fastreg.pipeline import load, trainer
from fastreg.pipeline.models import build_model
from fastreg.pipeline.optimizers import build_optimizers
from fastreg.pipeline.recipes import RECIPES
from fastreg.pipeline.settings import resolve
from tests.pipeline.test_resume import assert_same_run, interrupt_at
from tests.pipeline.toy import write_photos

timm = pytest.importorskip("timm")
RESNET, CPU = "resnet18.a1_in1k", torch.device("cpu")


def test_resnet18_is_fine_tuned_and_then_needs_no_download(train, monkeypatch, capsys):
    write_photos("photos", 50)
    flags = [
        "--model",
        f"timm/{RESNET}",
        "--image-size",
        "32",
        "--epochs",
        "2",
        "--batch-size",
        "16",
        "--device",
        "cpu",
    ]
    with fastreg.backend("torch"):  # other tests cover the kernels, which take long to compile
        run = train("--data", "photos", *flags, "--precision", "float32")
        assert run.metrics["settings"]["recipe"] == "finetune"
        assert run.metrics["history"][-1]["train_accuracy"] > 0.8

        original = timm.create_model(RESNET, pretrained=True, num_classes=3).eval()
        moved = (run.weights["conv1.weight"] - original.conv1.weight).norm() / original.conv1.weight.norm()
        assert 0 < moved < 0.01
        assert run.weights["bn1.running_var"].equal(original.bn1.running_var)
        original.load_state_dict(run.weights)

        def offline(name, pretrained, create=timm.create_model, **options):
            assert not pretrained
            return create(name, **options)

        monkeypatch.setattr(timm, "create_model", offline)
        images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
        mean, std = (torch.tensor(original.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
        torch.testing.assert_close(load(run.path)(images), original((images / 255 - mean) / std), rtol=1e-3, atol=1e-4)
        assert main(["predict", str(run.path), "photos/blue/0.jpg"]) == 0
        assert main(["train", "--resume", "--out", str(run.path), "--device", "cpu"]) == 0


@pytest.fixture
def untrained(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))


def test_a_compiled_run_compiles_once_learns_alike_and_resumes_exactly(train, untrained, monkeypatch):
    write_photos("photos", 9)  # 21 training images: two batches and a remainder
    flags = ["--data", "photos", "--model", "timm/test_efficientnet", "--image-size", "32", "--batch-size", "8"]
    flags += ["--epochs", "2", "--precision", "float32", "--device", "cpu"]
    graphs, compile = [], torch.compile

    def counting(model, backend, **options):
        assert backend == "fastreg"
        return compile(model, backend=lambda *graph: graphs.append(1) or compile_backend(*graph), **options)

    monkeypatch.setattr(torch, "compile", counting)
    with fastreg.backend("torch"):
        plain = train(*flags)
        assert not graphs
        monkeypatch.setattr(trainer, "_COMPILE_PIXELS", 2 * 16 * 32**2)
        compiled = train(*flags)
        assert len(graphs) == 1 and "compiled" in compiled.printed
        torch.testing.assert_close(compiled.weights, plain.weights, rtol=1e-3, atol=1e-4)
        interrupt_at(monkeypatch, trainer.Trainer, "run_epoch", 2)
        assert main(["train", *flags, "--out", "broken"]) == 130
        assert_same_run(train("--resume", "--device", "cpu", out="broken"), compiled)
    torch.compiler.reset()


def test_class_folders_choose_the_recipe():
    def recipe(**given):
        return resolve({"data": "photos"} | given, CPU).recipe

    write_photos("photos", 1)
    assert (recipe(), recipe(model="vgg"), recipe(recipe="fast")) == ("finetune", "best", "fast")
    assert (recipe(data="sample"), recipe(data="sample", model=f"timm/{RESNET}")) == ("reference", "finetune")


def test_a_network_gets_the_image_size_that_it_was_trained_on(refused, toy, untrained):
    assert resolve({"model": "timm/eca_halonext26ts"}, CPU).image_size == 256
    flags = ["--model", "timm/eca_halonext26ts", "--image-size", "40", "--impl", "torch", "--batch-size", "2"]
    assert "it was made for --image-size 256" in refused("train", *toy[:2], *flags)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_every_parameter_of_a_transformer_is_optimized_once(optimizer):
    settings = resolve({"model": "timm/test_vit", "optimizer": optimizer}, CPU)
    model = build_model(torch.nn, settings, (1, 32, 48), 3)
    assert model(torch.rand(2, 1, 32, 48)).shape == (2, 3)
    groups = [group for optimizer in build_optimizers(model, settings) for group in optimizer.param_groups]
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, model.parameters()))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model timm/resnet18.a1_in1", f"did you mean timm/{RESNET}?"),
        ("--model timm/hf-hub:timm/resnet18", "timm has no pretrained network called hf-hub:"),
        ("--model timm/qwen3_vit_88m_enc", "is an encoder with no last layer"),
        ("--recipe finetune --recalibrate", "needs a --norm-momentum above 0"),
        ("--recipe finetune --no-batch-norm", "--batch-norm does not apply to timm/"),
    ],
)
def test_bad_choices_are_refused_at_once(refused, flags, cause):
    assert cause in refused("train", *flags.split())
    assert not Path("runs").exists()


def test_without_timm_the_error_says_what_to_do(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    line = refused("train", "--data", write_photos("photos", 1))
    assert f"{RECIPES['finetune'].model} needs timm: pip install" in line and "--recipe best" in line
