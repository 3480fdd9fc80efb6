import os
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastreg.pipeline import data
from fastreg.pipeline.data import listing, photos
from fastreg.pipeline.errors import PipelineError
from tests.pipeline.toy import COLOURS, write_photos


def test_class_folders_give_names_labels_and_a_held_out_test_set():
    dataset = data.load(str(write_photos("photos", 20)), image_size=16)
    assert dataset.names == list(COLOURS)
    assert dataset.notes == ("There is no test set: holding out 6 images, 10% of each class.",)
    assert not set(dataset.train.images.paths) & set(dataset.test.images.paths)
    for split, count in ((dataset.train, 18), (dataset.test, 2)):
        assert split.labels.bincount().tolist() == [count] * 3
        for image, label in zip(split.pixels(), split.labels, strict=True):
            assert image.float().mean((1, 2)).tolist() == pytest.approx(COLOURS[dataset.names[label]], abs=12)


def test_clutter_links_and_other_spellings_change_nothing():
    clean = data.load(str(write_photos("clean")))
    root = write_photos("messy")
    (root / "grün").rename("elsewhere")
    (root / unicodedata.normalize("NFD", "grün")).symlink_to(Path("elsewhere").absolute())
    (root / "blue" / "loop").symlink_to(root.absolute())
    (root / "赤" / "9.PNG").rename(root / "赤" / "9 صورة.jpg")
    junk = ".DS_Store blue/._0.jpg blue/Thumbs.db blue/desktop.ini blue/@eaDir/0.jpg __MACOSX/blue/0.jpg .cache/0.png"
    for name in [*junk.split(), "blue/run/checkpoint.pt", "blue/run/curves.png", "赤/checkpoint.pt"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"junk")
    messy = data.load("messy")
    assert (messy.fingerprint(), messy.names, messy.notes) == (clean.fingerprint(), clean.names, clean.notes)

    (root / "blue" / "new.HEIC").touch()
    (root / "loose.jpg").touch()
    notes = data.load("messy").notes
    assert "not JPEG, PNG, WebP, AVIF, TIFF, BMP or GIF: 1, such as " + str(root / "blue" / "new.HEIC") in notes[0]
    assert "in no class's folder: 1, such as " + str(root / "loose.jpg") in notes[1]


@pytest.mark.parametrize("root", ["photos", "photos/train", "photos/training_set/training_set"])
def test_a_class_folder_without_images_is_named(root):
    write_photos(root)
    Path(root, "empty").mkdir()
    Path(root, "unread").mkdir(), Path(root, "unread/0.heic").touch()
    dataset = data.load("photos")
    assert dataset.names == list(COLOURS)
    assert "Skipped folders that hold no image, and so are no class: empty, unread" in dataset.notes


@pytest.mark.parametrize(
    "splits",
    [
        "training_set test_set",
        "seg_train/seg_train seg_test/seg_test",
        "TrainData TestData",
        "trainset Test",
        "train2017 test2017",
    ],
)
def test_splits_are_known_by_a_word_in_their_names(splits):
    for name, count in zip(splits.split(), (4, 2), strict=True):
        write_photos(f"photos/{name}", count)
    dataset = data.load("photos")
    assert (dataset.names, len(dataset.train.labels), len(dataset.test.labels)) == (list(COLOURS), 12, 6)


def touch(files):
    for number, name in enumerate(files.split()):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), number).save(Path("photos", name), "PNG")


@pytest.mark.parametrize(
    "files",
    [
        "freight_train/a/0.png freight_train/b/0.png test_tube/c/0.png bus/0.png car/0.png",
        "cat/images/0.png cat/images/1.png dog/images/0.png",
        "cat/tabby/0.png cat/manx/0.png dog/pug/0.png dog/collie/0.png",
    ],
)
def test_classes_may_have_folders_of_their_own(files):
    touch(files)
    assert data.load("photos").names == sorted({name.partition("/")[0] for name in files.split()})


@pytest.mark.parametrize("extra", ["cat/a/9.tif", "dog/a/9.png dog/b/9.png"])
def test_a_run_of_format_3_finds_the_files_that_it_found_then(extra):
    touch(f"cat/a/0.png cat/b/0.png dog/0.png dog/1.png {extra}")
    then = listing.read(data.list_files("photos", older=True), 2, lambda items, _: items)
    assert not any(path.endswith(".tif") for path in then.train.images.digests)
    again = data.load_again("photos", "auto", 2, lambda items, _: items, {"data": then.fingerprint()})
    assert again.test.images.paths == then.test.images.paths


@pytest.mark.parametrize(
    "splits", ["train val test", "Training Validation Testing", "train test", "train valid", "train"]
)
def test_split_folders_are_used(splits):
    counts = dict(zip(splits.split(), (10, 3, 4), strict=False))
    for name, count in counts.items():
        write_photos(f"photos/{name}", count)
    given = {name[:2].lower(): 3 * count for name, count in counts.items()}
    dataset = data.load("photos")
    assert dataset.names == list(COLOURS)
    assert len(dataset.train.labels) == 30 - 3 * ("te" not in given)
    assert len(dataset.test.labels) == given.get("te", 3)
    assert (dataset.validation and len(dataset.validation.labels)) == given.get("va")
    assert bool(dataset.notes) == ("te" not in given)


def test_a_test_folder_may_lack_classes_or_labels():
    write_photos("photos/train")
    write_photos("photos/test", 2, {"赤": COLOURS["赤"]})
    assert data.load("photos").test.labels.tolist() == [2, 2]
    Path("photos/test/赤").rename("unlabelled")
    Path("unlabelled").replace("photos/test")
    skipped, held_out = data.load("photos").notes
    assert "in no class's folder: 2" in skipped and "no test set" in held_out


def test_train_may_be_a_class():
    root = write_photos("photos", 2, dict(zip(("bus", "car", "train"), COLOURS.values(), strict=True)))
    assert data.load(str(root)).names == ["bus", "car", "train"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ("cat/0.png cat/1.png", "one class only, cat"),
        ("cat/0.png dog/0.png", "no class with a second image"),
        ("train/cat/0.png train/dog/0.png test/cow/0.png", "0.png is of the class cow, which has no training images"),
        ("train/0.png test/0.png", "needs a train folder with a folder for each class"),
        ("val/cat/0.png test/cat/0.png", "needs a train folder"),
        ("train/cat/0.png train/dog/0.png extra/0.png", "could be a split or a class beside extra"),
        ("lernen/cat/0.png lernen/dog/0.png prüfen/cat/0.png", "both hold cat, .* rename splits to train, val"),
        ("a/x/cat/0.png a/x/dog/0.png b/y/cat/0.png b/y/dog/0.png", "a and b both hold cat, dog"),
        ("cat/train/0.png cat/test/0.png dog/train/0.png dog/test/0.png", "could be splits or classes"),
        ("train_a/cat/0.png train_a/dog/0.png train_b/cat/0.png train_b/dog/0.png", "could be splits or classes"),
        ("training_set/0.png training_set/1.png test_set/0.png", "needs a train folder"),
        ("0.png 1.png", "is not a data set: --data takes sample, fashion-mnist, a folder with a folder of JPEG"),
        ("cat/0.heic dog/0.heic", "is not a data set"),
    ],
)
def test_a_layout_that_cannot_be_used_names_the_cause(files, cause):
    touch(files)
    with pytest.raises(PipelineError, match=cause):
        data.load("photos")


def test_a_file_of_another_kind_gets_the_list_of_kinds(refused):
    Path("labels.json").write_text("{}")
    shutil.make_archive("photos", "zip", write_photos("photos", 1))
    for name in ("labels.json", "photos.zip", "photos/blue/0.jpg"):
        assert f"{name} is not a data set: --data takes {data.KINDS}" in refused("train", "--data", name)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"<html>Not found</html>"),
        lambda path: path.write_bytes(path.with_name("0.jpg").read_bytes()[:-60]),
        lambda path: path.symlink_to("gone"),
    ],
)
def test_a_broken_image_is_named_in_one_plain_line_before_training(refused, spoil):
    spoil(write_photos("photos") / "blue" / os.fsdecode(b"bad\n\x1b[2J\xff.jpg"))
    assert r"blue/bad\n\x1b[2J\udcff.jpg" in refused("train", "--data", "photos", "--recipe", "best")
    assert not Path("runs").exists()


def test_images_past_the_memory_bound_are_decoded_again_to_the_same_pixels(monkeypatch):
    whole = data.load(str(write_photos("photos")))
    monkeypatch.setattr(photos, "CACHE_BYTES", 10_000)
    bounded = data.load("photos")
    assert 5_000 < sum(image.nbytes for image in bounded.train.images.cached.values()) <= 10_000
    assert len(whole.train.images.cached) == 30
    assert all(a.equal(b) for a, b in zip(bounded.train.pixels(), whole.train.pixels(), strict=True))


@given(counts=st.lists(st.integers(0, 40), min_size=1, max_size=6).filter(any), share=st.floats(0.01, 0.99))
def test_a_stratified_share_is_of_each_class_and_empties_none(counts, share):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    kept, held = data.hold_out(data.Split(torch.arange(len(labels)), labels), share, stratify=True)
    rows = held.images.tolist() if held else []
    assert sorted(kept.images.tolist() + rows) == list(range(len(labels)))
    assert kept.labels.equal(labels[kept.images])
    for label, count in enumerate(counts):
        taken = labels[rows].tolist().count(label)
        assert 0 < taken < count and abs(taken - share * count) <= 1 if count > 1 else taken == 0
