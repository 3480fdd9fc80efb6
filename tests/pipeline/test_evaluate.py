import csv
import json
import shutil
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastreg
from fastreg.cli import main
from fastreg.pipeline import data, plots, report, scoring
from tests.pipeline.toy import COLOURS, toy_arrays, write_photos

SMALL = ["--recipe", "best", "--width", "2", "--epochs", "1", "--device", "cpu"]


@pytest.fixture(autouse=True)
def _no_kernels():
    with fastreg.backend("torch"):  # they take long to compile
        yield


@pytest.fixture
def evaluate(capsys):
    def run(*arguments):
        assert main(["evaluate", *map(str, arguments), "--device", "cpu"]) == 0, capsys.readouterr().err
        printed = capsys.readouterr().out
        return json.loads(Path(printed.split()[-1], "report.json").read_text())["report"], printed

    return run


def outcomes(labels, predicted):
    return scoring.Outcomes(torch.tensor(labels), torch.tensor(predicted), *torch.ones(2, len(labels)))


@settings(max_examples=25, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=60))
def test_the_figures_are_scikit_learns_and_scipys(pairs):
    metrics, stats = pytest.importorskip("sklearn.metrics"), pytest.importorskip("scipy.stats")
    labels, predicted = zip(*pairs, strict=True)
    found = report.summarise(outcomes(labels, predicted), list("abcd"))
    options = {"labels": range(4), "zero_division": np.nan}
    precision, recall, _, counts = metrics.precision_recall_fscore_support(labels, predicted, **options)
    confusion = metrics.confusion_matrix(labels, predicted, labels=range(4))
    assert found["mean_recall"] == pytest.approx(np.nanmean(recall))
    assert found["largest_class_accuracy"] == counts.max() / len(pairs)
    for label, row in enumerate(found["classes"]):
        figures = np.array([row["recall"], row["precision"]], float)
        np.testing.assert_allclose(figures, [recall[label], precision[label]])
        assert [row["predicted_as"].get(name, 0) for name in "abcd"] == confusion[label].tolist()
        if counts[label]:
            wilson = stats.binomtest(confusion[label, label], int(counts[label])).proportion_ci(method="wilson")
            assert row["interval"] == pytest.approx(list(wilson), abs=1e-9)


@pytest.mark.filterwarnings("error")
def test_the_pictures_take_any_names_and_any_number_of_classes(pictures):
    names = ["$\\bad$", "赤", "line\nbreak", "long" * 50, *map(str, range(2000))]
    found = report.summarise(outcomes([0, 1, 2, 3, 4], [1, 2, 3, 1999, 4]), names)
    found["worst"] = [{"image": "/$_$.png", "label": names[0], "predicted": names[1], "probability": 0.5}]
    for picture in (plots.draw_confusion(found, [0, 1, 2, 3]), plots.draw_mistakes(found, np.ones((1, 5, 4, 4)))):
        Path("picture.png").write_bytes(picture)
        assert matplotlib.image.imread("picture.png").std() > 0
    assert report._shown_classes(found) == list(range(report.SHOWN_CLASSES))


def test_a_run_lists_its_files_and_is_never_scored_on_those_that_it_learned(train, evaluate, refused):
    run = train("--data", str(write_photos("photos", 20)), *SMALL)
    assert "Training images in each class: blue: 16, grün: 16, 赤: 16" in run.printed
    assert "Always guessing blue would score 33.33%" in run.printed
    with open(run.path / "split.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    held_out = {row["file"] for row in rows if row["split"] == "test"}
    assert held_out == set(data.load(str(Path("photos").absolute())).test.images.paths) and len(rows) == 60

    def same_as_the_run(found):
        expected = run.metrics["report"]
        return found["classes"] == expected["classes"] and found["loss"] == pytest.approx(expected["loss"], rel=1e-4)

    assert run.metrics["report"]["accuracy"] == run.metrics["test_accuracy"]
    assert same_as_the_run(evaluate(run.path, "--data", run.path / "split.csv")[0])
    write_photos("new", 3, {"赤": COLOURS["blue"]})
    shutil.copytree("new/赤", "photos/赤/later")
    assert same_as_the_run(evaluate(run.path)[0])
    found, printed = evaluate(run.path, "--data", "photos")
    assert found["images"] == 9 and "Leaving out 54 images" in printed

    found, _ = evaluate(run.path, "--data", "new")
    assert [row["images"] for row in found["classes"]] == [0, 0, 3]
    model = fastreg.pipeline.load(run.path)
    losses = [-model(mistake["image"]).log_softmax(1)[0, 2] for mistake in found["worst"]]
    assert len(losses) == 3 - 3 * found["accuracy"] and losses == sorted(losses, reverse=True)
    Path("new/赤").rename("new/red")
    assert "of the class red, which has no training images" in refused("evaluate", run.path, "--data", "new")


def test_copies_of_training_images_in_the_test_set_are_named():
    write_photos("photos/train"), write_photos("photos/test", 2)
    shutil.copy("photos/train/blue/0.jpg", "photos/test/blue/copy.jpg")
    (note,) = data.load("photos").notes
    assert "copies of training images" in note and "copy.jpg" in note


def test_a_run_on_arrays_is_scored_on_its_own_or_on_other_arrays(train, toy, evaluate, refused):
    arrays = toy_arrays()
    x, y = arrays["x_train"] / 255, arrays["y_train"]
    np.savez("toy.npz", x=x, y=y)
    run = train(*toy)
    shutil.copy("toy.npz", "moved.npz")
    for flags in ([], ["--data", "moved.npz"]):
        assert evaluate(run.path, *flags)[0]["loss"] == pytest.approx(run.metrics["test_loss"], rel=1e-4)

    x, y = arrays["x_test"][arrays["y_test"] == 1], np.ones(8, int)
    logits = fastreg.pipeline.load(run.path)(torch.from_numpy(x[:, None]))
    for images, labels in ((x, y), (x / 255, y.astype(str))):
        np.savez("new.npz", x=images, y=labels)
        found, _ = evaluate(run.path, "--data", "new.npz")
        assert found["loss"] == pytest.approx(-logits.log_softmax(1)[:, 1].mean().item(), rel=1e-4)
    for images, labels, cause in (
        (x * 1.0, y, "differ in scale"),
        (x, y + 2, "the run has 3 classes"),
        (np.stack([x, x], -1), y, "has 2 channels"),
    ):
        np.savez("toy.npz", x=images, y=labels)
        assert cause in refused("evaluate", run.path, "--data", "toy.npz")
    np.savez("toy.npz", **arrays)
    assert "no longer holds the run's data" in refused("evaluate", run.path)
