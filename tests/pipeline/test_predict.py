import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fastreg
from fastreg.cli import COMMANDS, main, parse
from fastreg.pipeline import data, load
from fastreg.pipeline.errors import PipelineError
from fastreg.pipeline.trainer import Trainer
from tests.pipeline.test_npz import Tripwire
from tests.pipeline.test_resume import assert_same_run, interrupt_at
from tests.pipeline.toy import COLOURS, ROOT, toy_arrays, write_photos

SMALL = ["--data", "photos", "--width", "4", "--batch-size", "8", "--device", "cpu"]


@pytest.fixture(autouse=True)
def _no_kernels():
    with fastreg.backend("torch"):  # these tests are of the pipeline, and kernels take long to compile
        yield


@pytest.fixture
def predict(capsys):
    def run(*arguments, status=0):
        assert main(["predict", *map(str, arguments), "--device", "cpu"]) == status
        printed = capsys.readouterr()
        return [line.split("\t") for line in printed.out.splitlines()], printed.err.splitlines()

    return run


def pixels(path):
    with Image.open(path) as image:
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)


@pytest.mark.parametrize(
    "flags", ["--model vgg", "--recipe fast --flip", "--model vgg --augment photo --image-size 16"]
)
def test_photos_are_learnt_and_predicted_as_the_run_scored_them(train, predict, flags):
    write_photos("photos", 20)
    run = train(*SMALL, "--epochs", "6", *flags.split())
    assert "reading images" in run.printed and "60/60" in run.printed
    assert "3 classes: blue, grün, 赤" in run.printed and "There is no test set" in run.printed
    assert run.metrics["test_accuracy"] == run.metrics["history"][-1]["validation_accuracy"] == 1

    paths = data.load("photos").test.images.paths
    shutil.move("photos", "moved")
    lines, _ = predict(run.path, *(paths := [path.replace("photos", "moved", 1) for path in paths]))
    assert [line[:2] for line in lines] == [[path, Path(path).parent.name] for path in paths]
    probabilities = torch.tensor([float(line[2]) for line in lines])
    assert -probabilities.log().mean() == pytest.approx(run.metrics["test_loss"], abs=2e-4)

    state = torch.get_rng_state()
    model = load(run.path)
    assert torch.get_rng_state().equal(state)
    assert model.classes == list(COLOURS) and not any(layer.training for layer in model.modules())
    logits = model(images := [pixels(path) for path in paths])
    torch.testing.assert_close(logits.softmax(1).amax(1), probabilities, rtol=0, atol=0.02)
    torch.testing.assert_close(model(images[0][None]), logits[:1], rtol=1e-3, atol=1e-3)


def test_a_run_on_photos_resumes_exactly_and_only_on_the_same_files(train, refused, monkeypatch):
    write_photos("photos/train"), write_photos("photos/val", 2)
    flags = [*SMALL, "--recipe", "fast", "--augment", "photo", "--epochs", "3"]
    unbroken = train(*flags)
    assert "Validating on 6 images of the validation folder" in unbroken.printed
    interrupt_at(monkeypatch, Trainer, "run_epoch", 2)
    assert main(["train", *flags, "--out", "broken"]) == 130
    assert_same_run(train("--resume", "--device", "cpu", out="broken"), unbroken)
    shutil.copy("photos/train/blue/4.jpg", "photos/train/blue/0.jpg")
    assert "no longer holds the data" in refused("train", "--resume", "--out", "broken")


@pytest.mark.parametrize(
    ("stored", "as_uint8"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: x // 16, lambda x: x // 16),
        (lambda x: x / 255, lambda x: x),
        (lambda x: x.astype(np.uint16) * 257, lambda x: x),
        (lambda x: (x - 128.0) / 64, None),
    ],
)
def test_a_run_on_arrays_takes_images_in_the_right_units_or_refuses(train, toy, refused, stored, as_uint8):
    clean = toy_arrays()
    np.savez("toy.npz", **{key: stored(array) if key[0] == "x" else array for key, array in clean.items()})
    run = train(*toy, "--lr", "0.01", "--image-size", "8")
    model, labels = load(run.path), torch.from_numpy(clean["y_test"]).long()

    def loss(images):
        return torch.nn.functional.cross_entropy(model(torch.from_numpy(images[:, None])), labels).item()

    if run.metrics["data"]["scale"] == 1 / 255:
        with pytest.raises(TypeError, match="takes uint8 images, but got torch.float64"):
            loss(clean["x_test"] / 255)
    else:
        assert loss(stored(clean["x_test"])) == pytest.approx(run.metrics["test_loss"], rel=1e-4)
    if as_uint8:
        assert loss(as_uint8(clean["x_test"])) == pytest.approx(run.metrics["test_loss"], rel=1e-4)
    else:
        with pytest.raises(TypeError, match="in the units of its training data"):
            loss(clean["x_test"])
        assert "image files do not match" in refused("predict", run.path, "any.png")


@pytest.mark.parametrize(("low", "kind"), [(0, "folders"), (29_500, "folders"), (29_500, "arrays")])
def test_sixteen_bit_images_are_learnt_whatever_part_of_the_range_they_use(train, predict, low, kind):
    arrays = toy_arrays()
    arrays |= {key: arrays[key].astype(np.uint16) * 120 // 255 + low for key in ("x_train", "x_test")}
    np.savez("deep.npz", **arrays)
    for split in ("train", "test"):
        for number, (image, label) in enumerate(zip(arrays[f"x_{split}"], arrays[f"y_{split}"], strict=True)):
            (place := Path("photos", split, str(label))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(place / f"{number}.png")
    source = "photos" if kind == "folders" else "deep.npz"
    run = train(*SMALL, "--data", source, "--recipe", "best", "--epochs", "5", "--precision", "bfloat16")
    assert run.metrics["test_accuracy"] > 0.9
    lines, _ = predict(run.path, *Path("photos/test").glob("*/*"))
    assert np.mean([Path(path).parent.name == label for path, label, _ in lines]) == run.metrics["test_accuracy"]
    assert train("--resume", out=run.path).metrics == run.metrics
    if low:
        Image.new("L", (7, 9)).save("eight.png")
        assert "8 bits" in predict(run.path, "eight.png", status=1)[1][0]


@pytest.fixture
def stored():
    return Path(shutil.copytree(ROOT / "tests/stored/0.2.0", "run"))


def test_a_bad_file_does_not_stop_the_others_and_names_stay_text(predict, stored):
    Image.new("RGB", (30, 20)).save(odd := os.fsdecode(b"a\tb\n\x1b[31m\xe9.png"))
    lines, errors = predict(stored, "gone.png", odd, stored / "weights.pt", status=1)
    assert [line[0] for line in lines] == [r"a\tb\n\x1b[31m\udce9.png"]
    gone, damaged = sorted(errors)
    assert "gone.png cannot be read" in gone and "weights.pt is damaged, or is not a JPEG" in damaged


def test_folders_are_searched_and_the_likeliest_classes_are_listed(predict, stored, refused):
    write_photos("photos", 2), Path("photos/notes.txt").touch(), Path("empty").mkdir()
    lines, (note,) = predict(stored, "photos", "--top-k", "9")
    assert [line[0] for line in lines] == sorted(map(str, Path("photos").glob("*/*")))
    assert "skipped" in note and "notes.txt" in note
    model, path = load(stored), lines[0][0]
    expected = model(path)[0].softmax(0).detach().sort(descending=True)
    assert lines[0][1::2] == [model.classes[label] for label in expected.indices]
    assert list(map(float, lines[0][2::2])) == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert "holds no JPEG" in refused("predict", stored, "empty")
    assert "--top-k must be" in refused("predict", stored, "photos", "--top-k", "0")


def test_names_in_a_csv_stay_text(predict, stored, refused):
    names = ["=1+1.png", "-a.png", "@b.png", " +c.png", 'd;=e,"f"\n.png', "赤.png"]
    for name in names:
        Image.new("L", (4, 4)).save(name)
    metrics = json.loads((stored / "metrics.json").read_text())
    metrics["data"]["class_names"] = ["=A1", "+b", "c"]
    (stored / "metrics.json").write_text(json.dumps(metrics))
    assert main(["predict", str(stored), "--csv", "out.csv", "--top-k", "3", "--", *names]) == 0
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["file", "label", "probability", "label_2", "probability_2", "label_3", "probability_3"]
    assert [row[0] for row in rows] == [f"./{name}" for name in names[:4]] + names[4:]
    assert all(sorted(row[1::2]) == ["'+b", "'=A1", "c"] for row in rows)
    assert "has to end in .csv" in refused("predict", stored, "--csv", "赤.png", "@b.png")


def test_the_loaded_model_takes_paths_and_pil_images(stored):
    model, paths = load(stored), sorted(write_photos("photos", 2).glob("*/*.PNG"))
    expected = model(paths)
    (exif := Image.Exif())[0x0112] = 3
    Image.fromarray(pixels(paths[0]).permute(1, 2, 0).numpy()[::-1, ::-1]).save("turned.png", exif=exif)
    with Image.open("turned.png") as turned, Image.open(paths[1]) as second:
        torch.testing.assert_close(model([turned, second.convert("RGBA"), str(paths[2])]), expected)
        torch.testing.assert_close(model(turned), model(paths[0]))
    with pytest.raises(PipelineError, match="gone.png cannot be read"):
        model("gone.png")


@pytest.mark.parametrize(
    ("images", "error"),
    [
        (torch.zeros(1, 4, 4, dtype=torch.uint8), ValueError),
        (torch.zeros(2, 4, 4, 4, dtype=torch.uint8), ValueError),
        ([torch.zeros(1, 4, 4, dtype=torch.uint8), torch.zeros(1, 4, 4)], ValueError),
        (np.zeros((2, 1, 4, 4), np.uint8), TypeError),
        ([], TypeError),
    ],
)
def test_the_loaded_model_refuses_what_is_not_its_images(stored, images, error):
    with pytest.raises(error, match="expected|have to share"):
        load(stored)(images)


def test_a_run_that_cannot_be_loaded_says_why_and_runs_no_code(stored, refused):
    metrics = json.loads((stored / "metrics.json").read_text())
    for content, cause in (
        (json.dumps(metrics | {"format": 99}), "has metrics format 99"),
        (json.dumps(metrics)[:-9], "metrics.json is damaged"),
        (json.dumps(metrics | {"settings": metrics["settings"] | {"width": 2}}), "does not describe weights.pt"),
    ):
        (stored / "metrics.json").write_text(content)
        assert cause in refused("predict", stored, "any.png")
    torch.save({"weight": Tripwire()}, stored / "weights.pt")
    with pytest.raises(PipelineError, match="holds more than tensors"):
        load(stored)
    assert not Path("unpickled").exists()
    (stored / "metrics.json").unlink()
    assert "has not finished" in refused("predict", stored, "any.png")
    assert "holds no run" in refused("predict", "nowhere", "any.png")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_defaults_and_an_example_that_parses(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    printed = capsys.readouterr().out
    assert parse(printed.partition("example: fastreg ")[2].partition("\n")[0].split()).command == command
    expected = {"train": "(default: 0.0001; best 0.005; fast", "ablate": "learning rate (default: 0.002)"}
    expected["export"] = "FILE.onnx"
    assert expected.get(command, "(default: ") in printed
