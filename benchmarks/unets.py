"""U-Nets with InstanceNorm or GroupNorm, for benchmarks.models. Each gives a stock model and its inputs."""

from unittest import mock

import torch


def dynunet(last):
    """The first four stages of nnU-Net's 3-D network, as MONAI builds it."""
    with mock.patch("torch.jit.interface", lambda cls: cls, create=True):  # MONAI 1.6 needs it, and torch 2.16 lacks it
        from monai.networks.nets import DynUNet

    model = DynUNet(3, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[32, 64, 128, 256])
    layout = torch.channels_last_3d if last else torch.contiguous_format
    return model.to(memory_format=layout), (torch.randn(2, 1, 32, 40, 40).to(memory_format=layout),)


def denoiser(last):
    """A small diffusion model, with attention in its middle and the dropout of Ho et al. 2020."""
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3}
    model = UNet2DModel(32, block_out_channels=(32, 64, 64), layers_per_block=1, dropout=0.1, **blocks)
    layout = torch.channels_last if last else torch.contiguous_format
    inputs = torch.randn(32, 3, 32, 32).to(memory_format=layout), torch.randint(1000, (32,))
    return model.to(memory_format=layout), inputs
