"""The Triton kernels compile for a GPU. Run as a module, because the other tests' process has the interpreter on."""

import os
import subprocess
import sys

import pytest
import torch

from fastreg.augment import CutMix, ImageAugment
from tests.augment.oracle import COLOUR, GEOMETRY, images


def test_kernels_compile_for_sm_90_once_per_set_of_steps():
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def main():
    from benchmarks.gpu.offline import capture, read_code

    with capture("sm_90") as launches:
        for batch, side in [(1, 1), (16, 32), (7, 19)]:
            ImageAugment(**{**GEOMETRY, "rotation_range": side}, fill_mode="wrap")(images(batch, 1, side, side + 2))
        assert len(launches) == 3 and len({launch.compiled.hash for launch in launches}) == 1
        x, indices = images(4, 3, 8, 8), torch.arange(4)
        ImageAugment(**COLOUR, samplewise_std_normalization=True, mean=1, std=2, erase_p=0.5)(x, indices)
        CutMix(4)(x, indices)
    warp, colour, mix = (read_code(launch.compiled) for launch in launches[2:])
    assert warp.barriers == colour.barriers == mix.barriers == 0
    assert warp.registers <= 64 and colour.spilled_bytes == 0 and set(mix.stores) >= {128}


if __name__ == "__main__":
    main()
