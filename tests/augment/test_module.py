"""ImageAugment as users meet it: what its options draw, its modes and state, and its errors."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import fastreg
from fastreg.augment import CutMix, ImageAugment, statistics
from tests.augment.oracle import COLOUR, GEOMETRY, images

EVERYTHING = {**GEOMETRY, **COLOUR, "crop_padding": 2, "erase_p": 1, "noise_std": 1}


@pytest.fixture(params=["torch", "numba"])
def implementation(request):
    with fastreg.backend(request.param):
        yield


def ramps(count, side=21):
    axis = torch.arange(side) - (side - 1) / 2
    return torch.stack(torch.meshgrid(axis, axis, indexing="ij")).expand(count, -1, -1, -1)


def assert_uniform(values, low, high):
    even = torch.linspace(low, high, len(values))
    assert low - 1e-3 <= values.min() and values.max() <= high + 1e-3
    assert (values.sort().values - even).abs().max() < 2 * (high - low) / len(values) ** 0.5


def assert_share(events, p):
    assert abs(events.float().mean() - p) < 4 * math.sqrt(p * (1 - p) / len(events))


def test_each_image_draws_its_own_geometry(implementation):
    y = ImageAugment(40, zoom_range=0.2, shear_range=10, horizontal_flip=True)(ramps(2000))
    (across_y, across_x), (down_y, down_x) = y[:, :, 10, 11].T, y[:, :, 11, 10].T
    angle, flipped = (across_y / across_x).atan().rad2deg(), across_x < 0
    drawn = [angle, across_x.hypot(across_y), down_x.hypot(down_y), (-down_x / down_y).atan().rad2deg() - angle]
    for values, bounds in zip(drawn, [(-40, 40), (0.8, 1.2), (0.8, 1.2), (-10, 10)], strict=True):
        assert_uniform(values, *bounds)
    assert_share(flipped, 0.5)
    assert (torch.stack([*drawn, flipped]).corrcoef() - torch.eye(5)).abs().max() < 0.1


def test_a_mask_can_follow_its_image(implementation):
    x = ramps(9).contiguous()
    with torch.random.fork_rng():
        y = ImageAugment(30, zoom_range=0.2, brightness_range=(1, 1), erase_p=1e-9)(x)
    mask = ImageAugment(30, zoom_range=0.2, interpolation_order=0)(x[:, :1])
    assert (y[:, :1] - mask).abs().max() < 0.501


def test_padded_crop(implementation):
    x = images(1, 1, 5, 6).clamp(min=1)
    augment = ImageAugment(crop_size=(4, 6), crop_padding=1, fill_mode="constant")
    windows = F.pad(x[0, 0].float(), (1, 1, 1, 1)).unfold(0, 4, 1).unfold(1, 6, 1).flatten(0, 1)
    assert torch.equal(augment(x, [0] * 300)[:, 0].unique(dim=0), windows.unique(dim=0))
    augment.crop_size = (3, 2)
    assert torch.equal(augment.eval()(x), x[:, :, 1:4, 2:4].float())


def test_grayscale_and_channel_filter(implementation):
    x = torch.tensor([10.0, 20, 60]).view(1, 3, 1, 1).expand(2000, 3, 2, 2).contiguous()
    y = ImageAugment(grayscale_p=0.3)(x)[:, :, 0, 0]
    gray = (y - (2.989 + 11.74 + 6.84)).abs().amax(1) < 1e-4
    assert_share(gray, 0.3)
    torch.testing.assert_close(y[~gray], x[~gray, :, 0, 0])
    y = ImageAugment(channel_filter_p=0.6, value_range=(-1, 99))(x)[:, :, 0, 0]
    for row, p in [([10, -1, -1], 0.2), ([-1, 20, -1], 0.2), ([-1, -1, 60], 0.2), ([10, 20, 60], 0.4)]:
        assert_share((y == torch.tensor(row)).all(1), p)


def test_floats_are_clipped_only_to_a_given_range(implementation):
    x = torch.tensor([-2, 0.75, 200]).view(1, 1, 1, 3)
    assert ImageAugment(brightness_range=(2, 2))(x).flatten().tolist() == [-4, 1.5, 400]
    assert ImageAugment(brightness_range=(2, 2), value_range=(-1, 3))(x).flatten().tolist() == [-1, 2.5, 3]


def test_erasing(implementation):
    augment = ImageAugment(erase_p=0.7, erase_scale=(0.1, 0.3), erase_ratio=(1, 2), erase_value=5, mean=1)
    y = augment(torch.ones(500, 2, 40, 48))
    erased = y[:, 0] == 5
    assert torch.equal(y, 5.0 * erased[:, None].expand_as(y))
    heights, widths, areas = erased.any(2).sum(1), erased.any(1).sum(1), erased.sum((1, 2))
    assert torch.equal(heights * widths, areas) and erased.any(0).any(0).all() and erased.any(0).any(1).all()
    assert_share(areas > 0, 0.7)
    shares, ratios = areas[areas > 0] / (40 * 48), (heights / widths)[areas > 0]
    assert 0.09 < shares.min() < 0.11 and 0.28 < shares.max() < 0.32
    assert 0.95 < ratios.min() < 1.05 and 1.85 < ratios.max() < 2.15


def test_noise_is_in_the_units_of_the_output(implementation):
    y = ImageAugment(rescale=1 / 255, noise_std=0.5)(torch.full((20, 1, 30, 30), 255, dtype=torch.uint8))
    assert abs(y.mean() - 1) < 0.02 and abs(y.std() - 0.5) < 0.02


def test_eval_is_deterministic_and_uses_no_random_numbers(implementation):
    x, state = images(4, 3, 6, 7), torch.get_rng_state()
    y = ImageAugment(**EVERYTHING, rescale=0.5, mean=(1, 2, 3), std=4).eval()(x)
    assert torch.equal(y, (x * 0.5 - torch.tensor([1, 2, 3])[:, None, None]) / 4)
    assert torch.equal(torch.get_rng_state(), state)


def test_seeding_and_the_input_is_left_alone(implementation):
    x, augment = torch.rand(4, 3, 6, 7), ImageAugment(**EVERYTHING, preprocessing_function=torch.neg_)
    kept = x.clone()
    with torch.random.fork_rng():
        first = augment(x)
    assert torch.equal(augment(x), first) and not torch.equal(augment(x), first)
    assert ImageAugment()(x).data_ptr() != x.data_ptr() and torch.equal(x, kept)


@pytest.mark.parametrize(
    "make", [list, np.array, lambda v: torch.tensor(v).byte(), lambda v: torch.tensor([v, v]).T.contiguous()[:, 0]]
)
def test_indices(implementation, make):
    x = images(300, 1, 3, 4)
    assert torch.equal(ImageAugment()(x, make([2, 255, 2, 0])), x[[2, 255, 2, 0]].float())


def test_channels_last_data_format(implementation):
    x, seen = images(2, 5, 6, 3), []
    augment = ImageAugment(data_format="channels_last", mean=(1, 2, 3), output_size=(5, 6))
    assert torch.equal(augment(x), x - torch.tensor([1.0, 2, 3])) and augment(x).is_contiguous()
    augment.preprocessing_function = lambda image: seen.append(image.shape) or image.flip(0)
    assert torch.equal(augment(x), x.flip(1) - torch.tensor([1.0, 2, 3])) and seen == [(5, 6, 3)] * 2


def test_gradients_and_float64_take_the_reference():
    x = torch.rand(2, 3, 4, 5, dtype=torch.float64, requires_grad=True)
    augment = ImageAugment(30, contrast_range=(0.5, 1.5), samplewise_std_normalization=True)
    augment.preprocessing_function = torch.square
    with torch.inference_mode():
        augment(x)
    assert torch.autograd.gradcheck(lambda x: torch.manual_seed(0) and augment(x), x, fast_mode=True)
    for bad, reason in [(x.float(), "a gradient is needed"), (x.detach(), "float64")]:
        with fastreg.backend("numba"), pytest.raises(fastreg.BackendError, match=reason):
            augment(bad)


def test_fit_sees_the_images_as_they_reach_that_step(monkeypatch):
    monkeypatch.setattr("fastreg.augment.image._FIT_BATCH_VALUES", 500)
    x = images(300, 3, 6, 6).sort(0).values
    steps = {"crop_size": 3, "preprocessing_function": lambda image: image.sqrt() + 1e3}
    y = ImageAugment(**steps, featurewise_std_normalization=True).fit(x).eval()(x)
    assert y.mean((0, 2, 3)).abs().max() < 1e-4 and (y.std((0, 2, 3), correction=0) - 1).abs().max() < 1e-4
    y = ImageAugment(**steps, zca_whitening=True).fit(x).eval()(x).flatten(1)
    torch.testing.assert_close(y.T @ y / len(y), torch.eye(27), rtol=0, atol=2e-3)


def test_fit_on_augmented_images():
    augment, x = ImageAugment(brightness_range=(1, 3), featurewise_center=True), torch.ones(10, 1, 2, 2)
    assert augment.fit(x).fitted_mean == 1
    assert abs(augment.fit(x, augment=True, rounds=50).fitted_mean - 2) < 0.1


def test_whitening_drops_directions_without_variance_and_precedes_erasing():
    x = images(10, 3, 4, 4, layout=torch.channels_last)
    augment = ImageAugment(zca_whitening=True, erase_p=1, erase_value=99, dtype=torch.bfloat16).fit(x)
    with torch.autocast("cpu"), fastreg.backend("torch"):
        y = augment(images(10, 3, 4, 4, layout=torch.channels_last))
    assert y.dtype == torch.bfloat16 and y.is_contiguous(memory_format=torch.channels_last)
    assert (y == 99).flatten(1).any(1).all() and y[y != 99].abs().max() < 10


def test_copies_and_state_dict():
    x, options = images(60, 1, 4, 4), {"rotation_range": 10, "zca_whitening": True}
    augment = ImageAugment(**options).fit(x).eval()
    expected, loaded = augment(x), torch.nn.Sequential(ImageAugment(**options)).eval()
    loaded.load_state_dict(torch.nn.Sequential(augment).state_dict())
    others = [loaded, copy.deepcopy(augment), pickle.loads(pickle.dumps(augment))]
    augment.fit(x // 2)
    assert all(torch.equal(other(x), expected) for other in others) and not torch.equal(augment(x), expected)
    assert repr(augment) == "ImageAugment(rotation_range=10.0, zca_whitening=True)"


def test_dataloader_workers_draw_differently():
    x, augment = images(1, 1, 8, 8), ImageAugment(40)
    augment(x)  # the parent has used its thread pool before it forks
    loader = DataLoader(
        [0] * 8,
        batch_size=2,
        num_workers=2,
        collate_fn=lambda indices: augment(x, indices),
        multiprocessing_context="fork",
    )
    assert len(torch.cat([*loader, *loader]).unique(dim=0)) == 16


def test_compile():
    x, indices = images(6, 3, 8, 8), torch.tensor([5, 1, 2])
    augment, mix = ImageAugment(**EVERYTHING, std=2), CutMix(6)

    def step(x, indices):
        return mix(augment(x, indices), indices)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    with fastreg.backend("numba"):
        with torch.random.fork_rng():
            expected = step(x, indices)
        torch.testing.assert_close(compiled(x, indices), expected, rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="indices holds a value that is out of range"):
            compiled(x, indices + 1)


def test_an_option_may_change_after_compiling():
    torch.compiler.reset()
    x, augment = images(2, 1, 8, 8), ImageAugment()
    compiled = torch.compile(augment, backend="eager", fullgraph=True)
    for augment.zoom_range in (0.1, 0.3):
        with torch.random.fork_rng():
            expected = augment(x)
        assert torch.equal(compiled(x), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"antialias": False}, {"resized_crop_scale": (0.5, 1)}])
def test_export(options):
    augment, x = ImageAugment(30, output_size=5, rescale=0.5, mean=3, **options).eval(), images(4, 3, 8, 8)
    exported = torch.export.export(augment, (x[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},)).module()
    torch.testing.assert_close(exported(x), augment(x), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("rotation_range", -1, ValueError),
        ("rotation_range", math.nan, ValueError),
        ("rotation_range", "40", TypeError),
        ("width_shift_range", -0.1, ValueError),
        ("height_shift_range", [], ValueError),
        ("zoom_range", 1.5, ValueError),
        ("zoom_range", (1.2, 0.8), ValueError),
        ("brightness_range", 0.2, ValueError),
        ("contrast_range", (-1, 1), ValueError),
        ("fill_mode", "mirror", ValueError),
        ("interpolation_order", 3, ValueError),
        ("horizontal_flip", 0.5, ValueError),
        ("output_size", 0, ValueError),
        ("crop_size", (4.5, 4), TypeError),
        ("resized_crop_scale", (0, 1), ValueError),
        ("resized_crop_ratio", (2, 1), ValueError),
        ("eval_crop_fraction", 1.5, ValueError),
        ("policy", "auto", ValueError),
        ("policy_magnitude", 31, ValueError),
        ("hue_range", 0.6, ValueError),
        ("mask_fill", "0", TypeError),
        ("erase_p", 1.1, ValueError),
        ("erase_scale", (0, 0.5), ValueError),
        ("std", (1, 0, 1), ValueError),
        ("rescale", math.inf, ValueError),
        ("preprocessing_function", 3, TypeError),
        ("dtype", torch.uint8, ValueError),
    ],
)
def test_bad_options(name, value, error):
    with pytest.raises(error, match=name):
        ImageAugment(**{name: value})
    augment = ImageAugment()
    with pytest.raises(error, match=name):
        setattr(augment, name, value)
    assert repr(augment) == "ImageAugment()"


X = torch.zeros(3, 2, 4, 4)


@pytest.mark.parametrize(
    ("options", "arguments", "error", "message"),
    [
        ({}, [X[0]], ValueError, "4-D batch.*after the DataLoader"),
        ({}, [X[None]], ValueError, r"4, 4\]. For volumes, use VolumeAugment$"),
        ({}, [X.numpy()], TypeError, "has to be a tensor"),
        ({}, [X.long()], TypeError, "uint8 or floating point"),
        ({}, [X[:, :, :0]], ValueError, "0 x 4"),
        ({}, [X[..., :1].expand(-1, -1, -1, 40000)], ValueError, "32768 pixels a side"),
        ({}, [X, [0, 3]], IndexError, r"\[0, 3\), but holds 3"),
        ({}, [X, [-1]], IndexError, "holds -1"),
        ({}, [X[:0], [0]], IndexError, "holds 0"),
        ({}, [X, [[0]]], ValueError, "1-D"),
        ({}, [X, [True, False, True]], TypeError, "integers"),
        ({"crop_size": 7, "crop_padding": 1}, [X], ValueError, "larger than"),
        ({"grayscale_p": 0.5}, [X], ValueError, "1 or 3 channels"),
        ({"mean": (1, 2, 3)}, [X], ValueError, "3 values"),
        ({"mean": 1, "featurewise_center": True}, [X], ValueError, "together"),
        ({"featurewise_center": True}, [X], RuntimeError, r"call fit\(images\) first"),
        ({"featurewise_std_normalization": True}, [X], RuntimeError, "call fit"),
        ({"zca_whitening": True}, [X], RuntimeError, "call fit"),
    ],
)
def test_bad_calls_use_no_random_numbers(options, arguments, error, message):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        ImageAugment(10, **options)(*arguments)
    assert torch.equal(torch.get_rng_state(), state)


def test_other_errors(monkeypatch):
    augment = ImageAugment(zca_whitening=True).fit(torch.rand_like(X))
    fitted = copy.deepcopy(augment.state_dict())
    monkeypatch.setattr(statistics, "MAX_WHITENED", 32)
    for call, message in [
        (lambda: augment(X[:, :1]), "fitted on 2 channels"),
        (lambda: augment(X[:, :, :3]), "fitted on images of 32 values"),
        (lambda: augment.fit(X[:0]), "empty batch"),
        (lambda: augment.fit(X / 0), "NaN"),
        (lambda: augment.fit(X, rounds=0), "rounds"),
        (lambda: augment.fit(torch.zeros(1, 1, 6, 6)), "up to 32 values"),
        (lambda: augment.apply_transform(X, {"angle": 3}), "not a transform parameter"),
        (lambda: augment.apply_transform(X, {"tx": math.nan}), "tx"),
        (lambda: ImageAugment(preprocessing_function=torch.sum)(X), r"shape \[2, 4, 4\], but gave \[\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    torch.testing.assert_close(augment.state_dict(), fitted)
