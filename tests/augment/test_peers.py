"""The reference and the kernels against Keras's ImageDataGenerator, and against torchvision for the other steps."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance

import fastreg
from fastreg.augment import ImageAugment
from fastreg_kernels.augment import FILL_MODES
from tests.augment.oracle import images

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:This ImageDataGenerator specifies")

WARP = {"theta": 33, "tx": 4.3, "ty": -7.6, "shear": 14, "zx": 2.3, "zy": 0.8}


@pytest.fixture(autouse=True, params=["torch", "numba"])
def _implementation(request):
    with fastreg.backend(request.param):
        yield


@pytest.fixture(scope="module")
def generator():
    pytest.importorskip("scipy")
    module = pytest.importorskip("keras.src.legacy.preprocessing.image")
    return lambda **options: module.ImageDataGenerator(data_format="channels_first", **options)


def each(function, x):
    return torch.from_numpy(np.stack([function(image.copy()) for image in x.float().numpy()]))


def assert_close(actual, expected, atol=5e-3):
    torch.testing.assert_close(actual, expected.float(), rtol=0, atol=atol)


def about_the_centre(parameters, height, width):
    """Keras swaps the coordinates of its pivot. These shifts put it back on the centre of a non-square image."""
    angle, shear = np.deg2rad([parameters["theta"], parameters["shear"]])
    unrotate = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    stretch = np.array([[1, -np.sin(shear)], [0, np.cos(shear)]]) * [parameters["zx"], parameters["zy"]]
    x, y = (unrotate - stretch) @ np.array([width - height, height - width]) / 2
    return {**parameters, "tx": parameters["tx"] + x, "ty": parameters["ty"] + y}


@pytest.mark.parametrize("size", [(12, 12), (9, 16), (15, 8)])
@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("fill_mode", FILL_MODES)
def test_transform(generator, fill_mode, order, size):
    x, options = images(2, 3, *size), {"fill_mode": fill_mode, "cval": 300, "interpolation_order": order}
    parameters = {**WARP, "flip_horizontal": True, "flip_vertical": order, "channel_shift_intensity": -40}
    expected = each(lambda image: generator(**options).apply_transform(image, about_the_centre(parameters, *size)), x)
    assert_close(ImageAugment(**options).apply_transform(x, parameters), expected)


@pytest.mark.parametrize("shifts", [(3, -2), (-17, 8), (0.25, 19.5)])
@pytest.mark.parametrize("fill_mode", FILL_MODES)
def test_shifts_of_a_non_square_image(generator, fill_mode, shifts):
    x, parameters = images(1, 1, 5, 9), {"tx": shifts[0], "ty": shifts[1], "brightness": None}
    expected = each(lambda image: generator(fill_mode=fill_mode).apply_transform(image, parameters), x)
    assert_close(ImageAugment(fill_mode=fill_mode).apply_transform(x, parameters), expected)


@pytest.mark.parametrize("factor", [0.4, 1.7])
def test_brightness(generator, factor):
    x = images(1, 3, 6, 7)
    theirs = generator().apply_transform(x[0].permute(1, 2, 0).float().numpy(), {"brightness": factor})
    ours = ImageAugment().apply_transform(x, {"brightness": factor})[0].permute(1, 2, 0)
    # Keras goes through Pillow's uint8, which truncates or rounds, by its version.
    truncates = ImageEnhance.Brightness(Image.new("L", (1, 1), 3)).enhance(0.25).getpixel((0, 0)) == 0
    assert_close(ours - 0.5 * truncates, torch.from_numpy(theirs), atol=0.501)


@pytest.mark.parametrize(
    "options",
    [
        {"samplewise_center": True},
        {"samplewise_std_normalization": True, "preprocessing_function": lambda image: (image - image.max()) ** 2},
        {"featurewise_center": True},
        {"featurewise_std_normalization": True},
        {"zca_whitening": True, "featurewise_std_normalization": True, "zca_epsilon": 0.1},
    ],
)
def test_standardize(generator, options):
    data = images(200, 3, 4, 5) // torch.tensor([1, 2, 5], dtype=torch.uint8)[:, None, None]
    theirs, ours = generator(rescale=1 / 255, **options), ImageAugment(rescale=1 / 255, **options).fit(data)
    theirs.fit(data.numpy())
    assert_close(ours(data[:5]), each(theirs.standardize, data[:5]), atol=5e-5)


@pytest.mark.parametrize("amount", [0.2, 3.0, 3, [2, 5], [0.1, 0.25]])
def test_shift_ranges(generator, amount):
    """On a ramp, the centre's change is the shift. The height shift moves rows only, and the width shift columns."""
    ramps = torch.stack(torch.meshgrid(torch.arange(20.0), torch.arange(40.0), indexing="ij")).expand(500, -1, -1, -1)
    for axis, (name, key) in enumerate([("height_shift_range", "tx"), ("width_shift_range", "ty")]):
        moved = (ImageAugment(**{name: amount})(ramps) - ramps)[:, :, 10, 20]
        keras = generator(**{name: amount})
        theirs = torch.tensor([float(keras.get_random_transform((1, 20, 40), seed)[key]) for seed in range(500)])
        assert moved[:, 1 - axis].abs().max() < 1e-5
        if isinstance(amount, float):
            quantiles = torch.tensor([0, 0.25, 0.5, 0.75, 1])
            assert_close(moved[:, axis].quantile(quantiles), theirs.quantile(quantiles), atol=0.2 * float(theirs.max()))
        else:
            assert_close(moved[:, axis].round(decimals=3).unique(), theirs.unique())


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
@pytest.mark.parametrize("factor", [0.0, 0.6, 1.8])
def test_colour_matches_torchvision(name, factor):
    functional, x = pytest.importorskip("torchvision.transforms.v2.functional"), torch.rand(2, 3, 6, 7)
    actual = ImageAugment(**{f"{name}_range": (factor, factor)}, value_range=(0, 1))(x)
    assert_close(actual, getattr(functional, f"adjust_{name}")(x, factor), atol=1e-6)


@pytest.mark.parametrize("turns", [-0.5, -0.13, 0.0, 0.31])
def test_hue_matches_torchvision(turns):
    functional, x = pytest.importorskip("torchvision.transforms.v2.functional"), torch.rand(2, 3, 6, 7)
    x[0, :, 0], x[0, :2, 1], x[0, 1:, 2] = 0.3, 0.9, 0.0  # gray, and channels that tie
    assert_close(ImageAugment(hue_range=(turns, turns))(x), functional.adjust_hue(x, turns), atol=2e-6)


@pytest.mark.parametrize("size", [(4, 6), (9, 27), (13, 5), (1, 1)])
@pytest.mark.parametrize(("mode", "antialias"), [("nearest-exact", False), ("bilinear", False), ("bilinear", True)])
def test_resizing_matches_interpolate(size, mode, antialias):
    x, options = images(2, 3, 6, 18), {"interpolation_order": mode == "bilinear", "antialias": antialias}
    augment = ImageAugment(output_size=size, fill_mode="constant", **options).eval()
    expected = F.interpolate(x.double(), size, mode=mode, antialias=antialias)
    assert_close(augment(x), expected)
    assert_close(augment(list(x)), expected)
