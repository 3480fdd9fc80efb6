"""Masks get their images' geometry, and nothing else."""

import pytest
import torch

import fastreg
from fastreg.augment import ImageAugment
from tests.augment.oracle import COLOUR, GEOMETRY, images, in_float64

CROP = {"output_size": (14, 17), "resized_crop_scale": (0.1, 1), "horizontal_flip": True, "vertical_flip": True}
CASES = {
    "nothing": {},
    "warp": {**GEOMETRY, "fill_mode": "constant", "crop_padding": 2, "output_size": 30},
    "reflected": {**GEOMETRY, "fill_mode": "reflect"},
    "resized crop": CROP,
    "both": {**CROP, "rotation_range": 40, "fill_mode": "constant"},
}
BIG = 2**60 + 1


def places(count, device="cpu"):
    return torch.arange(count * 19 * 23, device=device).view(count, 19, 23)


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_a_mask_goes_where_a_nearest_image_does(device, options):
    module = ImageAugment(**{**options, "cval": -5}, interpolation_order=0, mask_fill=BIG - 5)
    masks = places(3, device)
    y, followed = module(masks[:, None].float(), [2, 0], masks=masks + BIG)
    assert followed.dtype == torch.int64 and torch.equal(followed - BIG, y[:, 0].long())


@pytest.mark.parametrize("options", [CROP, {"rotation_range": 30, "fill_mode": "constant"}], ids=["list", "batch"])
def test_masks_follow_a_policy(device, options):
    module = ImageAugment(**options, policy="rand", policy_ops=4, policy_magnitude=13, mask_fill=-1)
    x, masks = images(4, 3, 19, 23, device=device), places(8, device).view(4, 2, 19, 23)
    if options is CROP:
        x, masks = ([item[:, k:, : 23 - 2 * k] for k, item in enumerate(batch)] for batch in (x, masks))
    expected = in_float64(module, x, masks=masks)[1]
    followed = module(x, masks=masks)[1]
    assert torch.equal(followed, expected) and (followed == -1).any()


def test_the_policy_moves_masks_as_it_does_images():
    module = ImageAugment(policy="rand", interpolation_order=0, output_size=(19, 23), resized_crop_scale=(0.5, 1))
    x = torch.zeros(300, 3, 19, 23, dtype=torch.uint8)
    x[:, :, 5:12, 3:15], module.policy_ops = 120, 1
    y, masks = module(x, masks=(x[:, 0] > 0).long())
    kept = (y > 60).all(1) == masks.bool()
    assert kept.flatten(1).all(1).float().mean() > 0.98


@pytest.mark.parametrize("implementation", ["torch", "numba"])
def test_masks_change_no_image_and_take_no_colour(implementation):
    module = ImageAugment(20, **COLOUR, rescale=0.1, erase_p=1, noise_std=1, preprocessing_function=torch.neg)
    x, masks = images(5, 3, 19, 23), places(5) % 3 * 100
    with fastreg.backend(implementation):
        with torch.random.fork_rng():
            expected = module(x)
        y, followed = module(x, masks=masks)
    assert torch.equal(y, expected) and followed.unique().tolist() == [0, 100, 200]


@pytest.mark.parametrize(
    ("dtype", "fill"), [(torch.bool, 1), (torch.uint8, 255), (torch.int8, -1), (torch.uint16, 65535)]
)
def test_dtypes_and_channels_last(device, dtype, fill):
    module = ImageAugment(crop_size=(21, 25), crop_padding=1, fill_mode="constant", data_format="channels_last")
    masks, module.mask_fill = (places(2, device) % (2 if dtype == torch.bool else 100)).permute(1, 2, 0)[None], fill
    _, followed = module(images(1, 19, 23, 1, device=device), masks=masks.to(dtype))
    assert followed.dtype == dtype
    assert torch.equal(followed.long(), torch.nn.functional.pad(masks, (0, 0, 1, 1, 1, 1), value=fill))


def test_compile():
    module, x, masks = ImageAugment(**CROP, policy="trivial"), images(3, 3, 19, 23), places(3)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for given, labels in [(x, masks), ([x[0], x[1, :, 3:]], [masks[0], masks[1, 3:]])]:
        with torch.random.fork_rng():
            expected = module(given, masks=labels)
        torch.testing.assert_close(compiled(given, masks=labels), expected, rtol=0, atol=0)


X, M = torch.zeros(2, 1, 4, 5), torch.zeros(2, 4, 5, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("x", "masks", "error", "message"),
    [
        (X, M.cfloat(), TypeError, "integers, booleans or floats"),
        (X, list(M), TypeError, "a tensor of integers"),
        (X, M[:1], ValueError, r"shape \[2, 4, 5\], with or without channels"),
        (X, M.mT, ValueError, r"but has \[2, 5, 4\]"),
        (X, M.to("meta"), ValueError, "is on meta"),
        (X, M.bool(), ValueError, "mask_fill is 200"),
        (list(X), [M[0]], ValueError, "a list of 2"),
        (list(X), [M[0], M[1, 1:]], ValueError, r"masks\[1\] has to have shape \[4, 5\]"),
        (list(X), [M[0], M[1].long()], ValueError, r"masks\[1\] has 1 channels of torch.int64"),
    ],
)
def test_bad_masks_use_no_random_numbers(x, masks, error, message):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        ImageAugment(**CROP, mask_fill=200)(x, masks=masks)
    assert torch.equal(torch.get_rng_state(), state)
