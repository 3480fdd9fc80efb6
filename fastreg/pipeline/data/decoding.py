"""Decodes images, however they were saved, into small upright tensors."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from fastreg.pipeline.data import colours, opening
from fastreg.pipeline.data.colours import DeepImage

S = TypeVar("S")
T = TypeVar("T")
Size = tuple[int, int]  # height, width
Source = str | os.PathLike | Image.Image
Decoded = Tensor | DeepImage  # a tensor is uint8 (3, H, W)

_MAX_THREADS = 8
_FILES_AT_ONCE = 256
_STRIP_PIXELS = 2**20
_LARGE_PIXELS = 2**24
_DRAFT_MARGIN = 3  # a JPEG is decoded at 1/2, 1/4 or 1/8 scale if that leaves this many times the size needed
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_UPRIGHT = {orientation: Image.Transpose[turn] for orientation, turn in enumerate(_TURNS, 2)}
_SIDEWAYS, _BOTTOM_FIRST = (5, 6, 7, 8), (3, 4, 7, 8)  # EXIF orientations


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation. ImageOps.exif_transpose also rewrites other tags, and fails on some that cameras write."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # viewers ignore damaged metadata too, whatever the damage
        return 1
    return orientation if orientation in _UPRIGHT else 1


def _upright_rows(image: Image.Image, orientation: int, start: int, stop: int) -> Image.Image:
    """These rows of the upright image, without turning the rest."""
    sideways = orientation in _SIDEWAYS
    if orientation in _BOTTOM_FIRST:
        rows = image.width if sideways else image.height
        start, stop = rows - stop, rows - start
    strip = image.crop((start, 0, stop, image.height) if sideways else (0, start, image.width, stop))
    return strip.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else strip


def centre_box(height: int, width: int, size: Size) -> tuple[slice, slice]:
    """The rows and columns of the largest centred box with the proportions of `size`."""
    zoom = min(height / size[0], width / size[1])
    rows, columns = (max(1, round(side * zoom)) for side in size)
    top, left = (height - rows) // 2, (width - columns) // 2
    return slice(top, top + rows), slice(left, left + columns)


def _kept_span(box: slice, side: int, length: int) -> tuple[int, float, float]:
    """The part of one axis to keep: its length after shrinking, and where it starts and ends in the image.

    The centre box shrinks to at most `side`. Up to half of that is also kept on either side, for random crops.
    """
    kept = min(side, box.stop - box.start)
    step = (box.stop - box.start) / kept
    margin = min(box.start * kept // (box.stop - box.start), kept // 2)
    return kept + 2 * margin, max(0, box.start - margin * step), min(length, box.stop + margin * step)


def _shrunk(image: Image.Image, size: Size, low_bytes: Image.Image | None = None) -> Decoded:
    """The image upright, converted and shrunk. It works on strips of rows, so it makes no second full-size image."""
    image.load()
    orientation, deep = _orientation(image), bool(low_bytes) or colours.is_deep(image)
    rows, columns = image.size if orientation in _SIDEWAYS else image.size[::-1]
    spans = map(_kept_span, centre_box(rows, columns, size), size, (rows, columns))
    (height, top, bottom), (width, left, right) = spans

    def narrowed(start: int, stop: int) -> list[np.ndarray]:
        strip, low = (each and _upright_rows(each, orientation, start, stop) for each in (image, low_bytes))
        assert strip
        planes = colours.deep_planes(strip, low) if deep else [colours.rgb(strip)]
        shape, box = (width, stop - start), (left, 0, right, stop - start)
        return [np.asarray(plane.resize(shape, Image.Resampling.BILINEAR, box)) for plane in planes]

    step = max(1, _STRIP_PIXELS // columns)
    strips = [narrowed(start, min(start + step, rows)) for start in range(0, rows, step)]
    planes = [Image.fromarray(np.concatenate(parts)) for parts in zip(*strips, strict=True)]
    arrays = [plane.resize((width, height), Image.Resampling.BILINEAR, (0, top, width, bottom)) for plane in planes]
    pixels = torch.from_numpy(np.stack(list(map(np.asarray, arrays))))
    return DeepImage(pixels, white=1 if image.mode == "F" else 65535) if deep else pixels[0].permute(2, 0, 1)


@functools.cache
def _thread_for_large_images(process: int) -> ThreadPoolExecutor:
    """The one thread that decodes large images. A lock would not bound the memory: glibc keeps what each thread frees.

    There is one for each process, because a fork copies no threads.
    """
    return ThreadPoolExecutor(1)


def decode(source: Source, size: Size) -> Decoded:
    """Decodes an image, and shrinks it to what a network with inputs of this size can use."""
    if isinstance(source, Image.Image):
        if not (opening.has_low_bytes(source) and (path := getattr(source, "filename", ""))):
            return _shrunk(source, size)
        source = path

    def work(open_image: opening.Opener) -> Decoded:
        def shrink() -> Decoded:
            with closing(image):  # unlike the image's own `with`, this frees its pixels
                if not opening.has_low_bytes(image):
                    return _shrunk(image, size)
                with closing(open_image()) as again:
                    return _shrunk(image, size, opening.load_low_bytes(again))

        image = open_image()
        image.draft(None, (_DRAFT_MARGIN * max(size),) * 2)
        if image.width * image.height <= _LARGE_PIXELS:
            return shrink()
        return _thread_for_large_images(os.getpid()).submit(shrink).result()

    return opening.read(os.fspath(source), work)


def short_side(path: str) -> int:
    def work(open_image: opening.Opener) -> int:
        with open_image() as image:
            return min(image.size)

    return opening.read(path, work)


def each(work: Callable[[S], T], items: Sequence[S]) -> Iterator[T]:
    """`work(item)` in order, on as many threads as torch uses. Pillow's warnings on metadata and size are dropped."""
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool:
        for start in range(0, len(items), _FILES_AT_ONCE):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module=r"PIL\.")
                results = list(pool.map(work, items[start : start + _FILES_AT_ONCE]))
            yield from results
