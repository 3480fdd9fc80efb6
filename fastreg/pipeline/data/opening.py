"""Opens image files with Pillow, and works around what it refuses or drops."""

import io
import re
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from PIL import Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from fastreg.pipeline.errors import PipelineError, first_line

T = TypeVar("T")
Opener = Callable[[], ImageFile]

KINDS = "JPEG, PNG, WebP, AVIF, TIFF, BMP or GIF"
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".gif")
MAX_PIXELS = 2**27  # room for a 108-megapixel camera

_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "AVIF",
    "TIFF",
    "BMP",
    "GIF",
)  # detected by content, as downloads often have a wrong suffix
_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")  # all that the picture depends on
_JFIF_RESOLUTION = b"\xff\xe0" + struct.pack(">H5sHBHHBB", 16, b"JFIF\0", 0x101, 1, 72, 72, 0, 0)


def _without_bad_metadata(path: str) -> bytes | None:
    """The bytes of a PNG or JPEG file, changed so that Pillow does not parse its metadata. None for other formats."""
    with open(path, "rb") as file:
        start = file.read(len(_PNG))
        if start.startswith(_JPEG):  # Pillow looks for the resolution in EXIF only if JFIF has none
            return _JPEG + _JFIF_RESOLUTION + Path(path).read_bytes()[len(_JPEG) :]
        if start != _PNG:
            return None
        kept = [start]  # Pillow refuses a profile or a text of more than 1 MB
        while len(header := file.read(8)) == 8:
            length, kind = struct.unpack(">I4s", header)
            if kind in _PNG_CHUNKS:
                kept += [header, file.read(length + 4)]
            else:
                file.seek(length + 4, io.SEEK_CUR)
        return b"".join(kept)


def _open(source: str | io.BytesIO) -> ImageFile:
    image = Image.open(source, formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def read(path: str, work: Callable[[Opener], T]) -> T:
    """Run `work` on a function that opens the file. Any failure becomes an error that names the file."""
    try:
        try:
            return work(lambda: _open(path))
        except (UnidentifiedImageError, ValueError, SyntaxError):
            if (content := _without_bad_metadata(path)) is None:
                raise
        return work(lambda: _open(io.BytesIO(content)))
    except Image.DecompressionBombError:
        raise PipelineError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError as error:
        raise PipelineError(f"{path} is damaged, or is not a {KINDS} image") from error
    except Exception as error:  # Pillow's parsers raise whatever they meet
        raise PipelineError(f"{path} cannot be read: {getattr(error, 'strerror', '') or first_line(error)}") from error


def _raw_mode(arguments: object) -> str:
    """The layout of a tile's bytes in the file, which is its decoder's first argument."""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def has_low_bytes(image: Image.Image) -> bool:
    """Whether this unloaded image has 16-bit colour, or 16-bit gray with alpha. Pillow keeps only the high bytes."""
    tiles = getattr(image, "tile", None)
    return bool(tiles and re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", _raw_mode(tiles[0].args)))


def load_low_bytes(image: ImageFile) -> Image.Image:
    """Loads a 16-bit image with the opposite byte order, so that Pillow keeps the low bytes instead of the high."""
    channels, _, order = _raw_mode(image.tile[0].args).partition(";16")
    little = order == "L" or (order == "N" and sys.byteorder == "little")
    # Pillow cannot swap gray with alpha, so its four bytes are read as four channels.
    mode = "RGBA" if channels == "LA" else f"{channels};16{'B' if little else 'L'}"
    image.tile = [
        tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode) for tile in image.tile
    ]
    image.load()
    image.info["gray"] = channels == "LA"
    return image
