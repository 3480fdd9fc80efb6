"""`mean` and `std` have to be in the units of the pixels that they meet."""

import pytest
import torch

from fastreg.augment import ImageAugment

PIXELS = torch.arange(0, 240, 5, dtype=torch.uint8).view(1, 3, 4, 4)
FRACTIONS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
LEVELS = {"mean": (123.7, 116.3, 103.5), "std": (58.4, 57.1, 57.4)}


@pytest.mark.parametrize(
    "options", [FRACTIONS, {"mean": 0.5, "std": 1}, {"mean": 0.5}, {"std": 0.25}, {**LEVELS, "rescale": 1 / 255}]
)
def test_statistics_in_other_units_are_refused(options):
    with pytest.raises(ValueError, match="rescale"):
        ImageAugment(**options)(PIXELS)


@pytest.mark.parametrize(
    ("options", "images"),
    [({**FRACTIONS, "rescale": 1 / 255}, PIXELS), (FRACTIONS, PIXELS / 255), (LEVELS, PIXELS),
     ({**FRACTIONS, "rescale": 1}, PIXELS), ({"mean": (0.5, 0.5, 0.5), "std": (9, 9, 9)}, PIXELS)],
)  # fmt: skip
def test_statistics_that_fit_or_are_insisted_on_are_used(options, images):
    mean, std = (torch.tensor(options[name]).view(3, 1, 1) for name in ("mean", "std"))
    torch.testing.assert_close(ImageAugment(**options)(images), (images * options.get("rescale", 1) - mean) / std)
