"""Small data sets for the pipeline's tests."""

import os
import struct
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fastreg.pipeline.data.idx import NAMES

ROOT = Path(__file__).parents[2]
DRAWINGS = ("draw_curves", "draw_confusion", "draw_mistakes")
SUBPROCESS = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")]), "OMP_NUM_THREADS": "1"}


def toy_arrays(shape=(9, 7), classes=3, sizes=(64, 24)):
    """Noisy images whose brightness gives away their class."""
    rng, arrays = np.random.default_rng(0), {}
    for split, size in zip(("train", "test"), sizes, strict=True):
        labels = rng.permutation(size) % classes
        brightness = (labels * 180 // (classes - 1)).reshape(-1, *[1] * len(shape))
        arrays[f"x_{split}"] = (brightness + rng.integers(0, 76, (size, *shape))).astype(np.uint8)
        arrays[f"y_{split}"] = labels.astype(np.uint8)
    return arrays


def idx_files():
    """The toy arrays as the contents of four IDX files, by name."""
    return {
        name: struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        for name, array in zip(NAMES, toy_arrays().values(), strict=True)
    }


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def untimed(metrics):
    history = [{**record, "seconds": None} for record in metrics["history"]]
    return {**metrics, "train_seconds": None, "history": history}


COLOURS = {"blue": (40, 60, 200), "grün": (40, 200, 60), "赤": (200, 40, 60)}


def write_photos(root, count=10, colours=COLOURS):
    """Class folders of noisy images in several sizes and formats, whose colour gives away their class."""
    rng = np.random.default_rng(count)
    for name, colour in colours.items():
        (folder := Path(root, name)).mkdir(parents=True)
        for number in range(count):
            pixels = np.add(colour, rng.integers(-40, 40, (*rng.integers(12, 40, 2), 3))).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{number}.{('jpg', 'PNG', 'WebP', 'JPEG')[number % 4]}")
    return Path(root)
