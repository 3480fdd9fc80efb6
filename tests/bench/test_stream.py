"""The kernels' random stream against csrc/philox.cpp, and that against Philox's published vectors."""

import ctypes

import pytest
import torch

import fastreg.nn.functional as F
from benchmarks.native import build
from fastreg.ops.draws import draw_seed

# From the known-answer tests of Random123 (D. E. Shaw Research): counter, key, result.
PUBLISHED = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return ctypes.CDLL(build("philox", tmp_path_factory.mktemp("csrc"), "-O1", "-shared", "-fPIC"))


@pytest.fixture
def count(backend):
    return 200_003 if backend == "numba" else 9_001


def next_seed(x):
    with torch.random.fork_rng():
        return ctypes.c_uint64(int(draw_seed(x.device)))


def span(tensor):
    return ctypes.c_uint64(tensor.numel()), ctypes.c_void_p(tensor.data_ptr())


@pytest.mark.parametrize(("counter", "key", "result"), PUBLISHED)
def test_published_vectors(native, counter, key, result):
    words = (ctypes.c_uint32 * 4)(*counter)
    native.philox(words, *map(ctypes.c_uint32, key))
    assert list(words) == result


@pytest.mark.parametrize("p", [0.001, 0.3, 0.9])
def test_masks(native, device, count, p):
    x, kept = torch.ones(count, device=device), torch.empty(count, dtype=torch.bool)
    native.masks(next_seed(x), ctypes.c_double(p), *span(kept))
    assert torch.equal(F.dropout(x, p).cpu() != 0, kept)


def test_normals(native, device, count):
    x, normals = torch.zeros(count, device=device), torch.empty(count, dtype=torch.float64)
    native.normals(next_seed(x), *span(normals))
    error = (F.gaussian_noise(x, 1.0).cpu() - normals).abs()
    # Rounding a uniform near 1 to float32 moves the radius r by 6e-8 / r.
    assert error.max() < 4e-4
    assert error.mean() < 1e-6
