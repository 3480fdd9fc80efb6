import io
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

import fastreg
from fastreg.pipeline.classifier import Inputs, Preprocess
from fastreg.pipeline.data import colours, decoding
from fastreg.pipeline.data.colours import DeepImage
from fastreg.pipeline.data.scale import Levels
from fastreg.pipeline.errors import PipelineError

SIZE = (24, 24)
ROWS, COLUMNS = np.mgrid[:24, :32]
COLOUR = np.stack([ROWS * 8, COLUMNS * 6, 200 - 3 * ROWS - 3 * COLUMNS], -1).astype(np.uint8)
GRAY = (ROWS * 3 + COLUMNS * 5).astype(np.uint8)
BLOCKS = COLOUR // 64 * 64  # few enough colours for a palette
SEEN = (COLUMNS < 20)[..., None]
# EXIF names the sides of the scene that the stored first row and first column show.
STORED = {
    1: lambda x: x,  # top, left
    2: lambda x: x[:, ::-1],  # top, right
    3: lambda x: x[::-1, ::-1],  # bottom, right
    4: lambda x: x[::-1],  # bottom, left
    5: lambda x: x.swapaxes(0, 1),  # left, top
    6: lambda x: x.swapaxes(0, 1)[::-1],  # right, top
    7: lambda x: x.swapaxes(0, 1)[::-1, ::-1],  # right, bottom
    8: lambda x: x.swapaxes(0, 1)[:, ::-1],  # left, bottom
}
FORMATS = {"JPEG": {"quality": 100, "subsampling": 0}, "PNG": {}, "WEBP": {"lossless": True}, "BMP": {}, "GIF": {}}
FORMATS |= {"TIFF": {}, "AVIF": {"quality": 100, "subsampling": "4:4:4"}}


def read(size=SIZE):
    (image,) = decoding.each(lambda path: decoding.decode(path, size), ["image"])
    return image


def as_uint8(image):
    return image.as_uint8() if isinstance(image, DeepImage) else image


def assert_reads_as(expected, image, format, **options):
    image.save("image", format, **FORMATS[format], **options)
    expected = np.broadcast_to(expected.reshape(24, 32, -1), (24, 32, 3))
    np.testing.assert_allclose(as_uint8(read()).permute(1, 2, 0).int(), expected, atol=4 * (format in ("JPEG", "AVIF")))


@pytest.mark.parametrize(
    ("expected", "mode", "formats"),
    [
        (COLOUR, "RGB", "JPEG PNG WEBP BMP TIFF AVIF"),
        (COLOUR, "RGBA", "PNG WEBP TIFF AVIF"),
        (COLOUR, "CMYK", "JPEG TIFF"),
        (GRAY, "L", "JPEG PNG BMP GIF"),
        (GRAY, "LA", "PNG"),
        (BLOCKS, "P", "PNG GIF"),
        (GRAY // 128 * 255, "1", "PNG"),
    ],
)
def test_every_mode_gives_the_clean_pixels(expected, mode, formats):
    for format in formats.split():
        assert_reads_as(expected, Image.fromarray(expected).convert(mode, palette=Image.Palette.ADAPTIVE), format)


def png(width, height, depth, colour_type, rows, **chunks):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    extra = b"".join(chunk(kind.encode(), body) for kind, body in chunks.items())
    body = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + extra + chunk(b"IDAT", body) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("colour_type", "pixels"), [(0, GRAY[..., None]), (2, COLOUR), (4, np.dstack([GRAY, GRAY | 255]))]
)
def test_a_sixteen_bit_png_keeps_every_bit(colour_type, pixels):
    values = np.where(pixels == 255, 65535, pixels.astype(int) * 3 + 29_500)
    Path("image").write_bytes(png(32, 24, 16, colour_type, values.astype(">u2")))
    expected = np.broadcast_to(values[..., : 3 if colour_type == 2 else 1], (24, 32, 3))
    with Image.open("image") as unloaded:
        for image in (read(), decoding.decode(unloaded, SIZE)):
            np.testing.assert_array_equal(image.levelled(Levels(1)).permute(1, 2, 0), expected)
            np.testing.assert_array_equal(image.as_uint8().permute(1, 2, 0), (expected / 257).round())


@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"compression": "zlib"}])
@pytest.mark.parametrize("dtype", ["uint16", "int16", "float32"])
def test_a_deep_tiff_keeps_every_bit(options, dtype):
    tifffile = pytest.importorskip("tifffile")
    for pixels in (GRAY[..., None], COLOUR)[: 1 + (dtype == "uint16")]:
        values = (pixels.astype(int) * 3 + (29_500 if dtype == "uint16" else -300)).astype(dtype)
        tifffile.imwrite("image", values.squeeze(), **options)
        np.testing.assert_array_equal(
            read().levelled(Levels(1)).permute(1, 2, 0), np.broadcast_to(values, COLOUR.shape)
        )


def test_what_is_transparent_is_white_whatever_colour_it_hides():
    assert_reads_as(np.where(SEEN, COLOUR, 255), Image.fromarray(np.dstack([COLOUR, SEEN * np.uint8(255)])), "PNG")
    keyed = Image.fromarray(np.where(SEEN[..., 0], GRAY, 254))
    wide = Image.fromarray(np.asarray(keyed).astype(np.uint16) * 257)
    for image, key in ((keyed, 254), (keyed.convert("P"), 254), (wide, 254 * 257)):
        assert_reads_as(np.where(SEEN[..., 0], GRAY, 255), image, "PNG", transparency=key)
    values = np.where(SEEN, COLOUR.astype(int) * 257, [1, 2, 3])
    Path("image").write_bytes(png(32, 24, 16, 2, values.astype(">u2"), tRNS=struct.pack(">3H", 1, 2, 3)))
    np.testing.assert_array_equal(read().as_uint8().permute(1, 2, 0), np.where(SEEN, COLOUR, 255))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_turns_the_image_upright(format, monkeypatch):
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 32 * 5)
    for orientation, store in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        assert_reads_as(COLOUR, Image.fromarray(store(COLOUR).copy()), format, exif=exif)


@settings(max_examples=150, deadline=None)
@given(format=st.sampled_from(["JPEG", "PNG", "WEBP"]), draws=st.data())
def test_damaged_exif_is_ignored(format, draws):
    (exif := Image.Exif()).update({0x010F: "a camera maker", 0x0112: 1, 0x011A: 72.0})
    damaged = bytearray(exif.tobytes()[: draws.draw(st.integers(16, 100))])
    for _ in range(2):  # a type, count or offset may then point past the end. No orientation is above 8
        damaged[draws.draw(st.integers(6, len(damaged) - 1))] = draws.draw(st.sampled_from([0, 9, 10, 12, 255]))
    assert_reads_as(COLOUR, Image.fromarray(COLOUR), format, exif=bytes(damaged))


@pytest.mark.parametrize("kind", ["iCCP", "zTXt", "iTXt"])
def test_megabytes_of_metadata_are_ignored(kind):
    body = (b"XML:com.adobe.xmp\0\1\0\0\0" if kind == "iTXt" else b"name\0\0") + zlib.compress(b" " * 2**21)
    (exif := Image.Exif())[0x0112] = 3
    Path("image").write_bytes(png(32, 24, 8, 2, COLOUR[::-1, ::-1], eXIf=exif.tobytes()[6:], **{kind: body}))
    np.testing.assert_array_equal(read().permute(1, 2, 0), COLOUR)
    assert decoding.short_side("image") == 24


def test_large_images_are_decoded_one_at_a_time_and_never_copied_whole(monkeypatch):
    Image.new("RGBA", (300, 200)).save("image", "PNG")
    monkeypatch.setattr(decoding, "_LARGE_PIXELS", 50_000)
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 3000)
    seen, rgb = set(), colours.rgb
    monkeypatch.setattr(colours, "rgb", lambda x: seen.add((x.size, threading.get_ident())) or rgb(x))
    with ThreadPoolExecutor(4) as pool:
        assert all(image.eq(255).all() for image in pool.map(decoding.decode, ["image"] * 8, [SIZE] * 8))
    ((strip, _),) = seen
    assert strip == (300, 10)


def test_a_profile_that_is_not_of_inks_is_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert_reads_as(COLOUR, Image.fromarray(COLOUR).convert("CMYK"), "JPEG", icc_profile=profile)


@settings(max_examples=60, deadline=None)
@given(stored=st.tuples(*[st.integers(1, 300)] * 2), size=st.tuples(*[st.integers(1, 20)] * 2), jpeg=st.booleans())
def test_a_file_reaches_the_network_as_its_whole_pixels_would(stored, size, jpeg):
    rows, columns = np.meshgrid(*(np.linspace(40, 200, side) for side in stored), indexing="ij")
    Image.fromarray(np.dstack([rows, columns, rows * 0 + 90]).astype(np.uint8)).save("image", "JPEG" if jpeg else "PNG")
    with Image.open("image") as image:
        whole = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    shrunk = read(size)
    assert shrunk.shape[1] <= 2 * size[0] and shrunk.shape[2] <= 2 * size[1]
    preprocess = Preprocess(Inputs((3, *size)))
    with fastreg.backend("torch"):
        assert (preprocess([shrunk]) - preprocess([whole])).abs().mean() < 0.02


@settings(max_examples=100, deadline=None)
@given(format=st.sampled_from(list(FORMATS)), draws=st.data())
def test_a_file_that_is_cut_short_is_named_or_whole(format, draws):
    Image.fromarray(COLOUR).save(content := io.BytesIO(), format)
    Path("image").write_bytes(content.getvalue())
    whole = read()
    Path("image").write_bytes(content.getvalue()[: draws.draw(st.integers(0, content.tell() - 1))])
    try:
        assert read().equal(whole)
    except PipelineError as error:
        assert str(error).startswith("image ")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [12_000, 100_000])  # Pillow itself warns of the one, and refuses the other
def test_an_image_past_the_limit_is_refused_by_its_header(side):
    Path("image").write_bytes(png(side, side, 8, 0, []))
    with pytest.raises(PipelineError, match="image has more than the limit of 134,217,728 pixels"):
        read()
