"""Reads an .npz file in Keras's convention. numpy.load would allocate whatever a header claims."""

import tokenize
import zipfile
import zlib
from pathlib import Path

from numpy.lib import format as npy

from fastreg.pipeline.data.payload import Arrays, Named, read_array
from fastreg.pipeline.errors import PipelineError

# zipfile raises RuntimeError for encrypted members, and NumPy's header parser lets the tokenizer's errors out.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, tokenize.TokenError)

# The accepted sets of array names. The first set whose training images are in the file is used.
_CONVENTIONS = (Arrays._fields, ("x", "y"), ("images", "labels"))


def claims_to_be(path: Path) -> bool:
    """Whether the file is named .npz, or is a zip archive of .npy files."""
    if path.suffix.lower() == ".npz":
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def _keys(archive: zipfile.ZipFile) -> tuple[str, ...]:
    held = {name.removesuffix(".npy").lower() for name in archive.namelist()}
    keys = next((keys for keys in _CONVENTIONS if keys[0] in held), _CONVENTIONS[0])
    return keys if held & set(keys[2:]) else keys[:2]


def _read(archive: zipfile.ZipFile, key: str) -> Named:
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    matches = [member for member, name in zip(archive.namelist(), names, strict=True) if name.lower() == key]
    if len(matches) != 1:
        raise PipelineError(
            f"{archive.filename} has {'more than one' if matches else 'no'} {key}: it needs "
            f"x_train and y_train, with both or neither of x_test and y_test, and holds {names[:10]}"
        )
    with archive.open(matches[0]) as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        return read_array(stream, f"{key} in {archive.filename}", shape, dtype, fortran)


def read_file(path: Path) -> Arrays:
    try:
        with zipfile.ZipFile(path) as archive:
            return Arrays(*(_read(archive, key) for key in _keys(archive)))
    except _DAMAGE as error:
        raise PipelineError(f"{path} is not a readable .npz file: {error}") from error
