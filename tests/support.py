"""Shared by the tests: tolerances against float64, and the layouts to try."""

import sys
from unittest import mock

import pytest
import torch

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = [torch.contiguous_format, torch.channels_last]

# Relative to the largest expected value. The halves allow one truncation, which is how Triton's interpreter rounds.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 5e-6, torch.bfloat16: 2**-7, torch.float16: 2**-10}

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def monai_networks():
    with mock.patch("torch.jit.interface", lambda cls: cls, create=True):  # MONAI 1.6 needs it, and torch 2.16 lacks it
        return pytest.importorskip("monai.networks.nets")


def assert_matches(actual, expected, dtype=None, scale=None):
    """`actual` equals the float64 `expected` to the precision of `dtype`, with NaN in the same places."""
    expected = expected.detach().double().cpu()
    if scale is None:
        scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    bound = TOLERANCE[dtype or actual.dtype] * scale
    torch.testing.assert_close(actual.detach().double().cpu(), expected, rtol=0, atol=bound, equal_nan=True)


def python_frames(layer, x):
    """How many a warm step enters, forward and backward, without those of calling `backward()` on any tensor."""

    def count(forward):
        for _ in range(4):
            entered = []
            sys.setprofile(lambda frame, event, _, entered=entered: event == "call" and entered.append(frame.f_code))
            try:
                forward(x).backward(gradient)
            finally:
                sys.setprofile(None)
        return len(entered)

    gradient = torch.ones_like(x.requires_grad_())
    return count(layer) - count(torch.neg)
