"""Past 2^31 elements. It takes 9 GB, so it runs on request: FASTREG_TEST_LARGE=1."""

import os

import pytest
import torch

import fastreg
from fastreg.ops.chain import Chain, NormState, run_chain
from tests.support import LAYOUTS, assert_matches

pytestmark = pytest.mark.skipif(not os.environ.get("FASTREG_TEST_LARGE"), reason="set FASTREG_TEST_LARGE=1")

SAMPLES = 2**13 + 1  # of 2^18 elements


@pytest.fixture(autouse=True)
def _numba():
    with fastreg.backend("numba"):
        yield


def test_dropout_reaches_the_tail_with_fresh_numbers():
    y = fastreg.nn.Dropout(inplace=True)(torch.ones(SAMPLES, 2**18, dtype=torch.bfloat16))
    assert y[-1].float().mean() == pytest.approx(1, abs=0.01)
    assert y[-1].unique().tolist() == [0, 2]
    assert not torch.equal(y[-1], y[0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [0, 2])
def test_a_chain_reaches_the_tail(layout, window):
    sample = (3 * torch.randn(1, 16, 128, 128) + 5).bfloat16()
    x = torch.empty((SAMPLES, 16, 128, 128), dtype=torch.bfloat16, memory_format=layout).copy_(sample)
    expected = torch.nn.functional.batch_norm(sample.double(), None, None, training=True)
    y = run_chain(Chain(norm="batch", window=window), x, None, NormState())
    assert_matches(y[-1:], torch.max_pool2d(expected, 2) if window else expected)
