"""The resized crop, antialiasing and lists, against torchvision and float64."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fastreg
from fastreg.augment import ImageAugment
from fastreg.ops.augment import Images, augment, draw_boxes
from tests.augment.oracle import COLOUR, images, in_float64
from tests.support import assert_matches

v2 = pytest.importorskip("torchvision.transforms.v2")
CROP = {"output_size": (19, 11), "resized_crop_scale": (0.08, 1)}
FLIPS = {"horizontal_flip": True, "vertical_flip": True}


def photos(*sizes, channels=3, device="cpu"):
    """In turn planar, packed, a window, and strided."""
    views = [lambda x: x, lambda x: x.permute(1, 2, 0).contiguous().permute(2, 0, 1)]
    views += [lambda x: F.pad(x, (1, 2, 3, 4))[:, 3:-4, 1:-2], lambda x: x.mT.contiguous().mT]
    return [views[k % 4](images(channels, *size, device=device)) for k, size in enumerate(sizes)]


def whole(sizes, size):
    return torch.tensor([[[0, side, out, 0] for side, out in zip(each, size, strict=True)] for each in sizes])


def test_a_crop_matches_torchvision(device):
    x = photos((40, 71), (33, 50), (9, 7), (30, 30), (1, 1), device=device)
    with torch.random.fork_rng():
        boxes = draw_boxes(whole([p.shape[1:] for p in x], (19, 11)).to(device), [0.08, 1.0], [3 / 4, 4 / 3]).tolist()
    for photo, y, (rows, columns) in zip(x, ImageAugment(**CROP)(x), boxes, strict=True):
        expected = v2.functional.resized_crop(photo.double(), rows[0], columns[0], rows[1], columns[1], [19, 11])
        assert_matches(y, expected)


@pytest.mark.parametrize("fraction", [0.875, 1])
def test_eval_matches_resize_and_centre_crop(device, fraction):
    x, state = photos((37, 50), (50, 37), (16, 16), (5, 90), device=device), torch.get_rng_state()
    y = ImageAugment(output_size=14, resized_crop_scale=(0.5, 1), eval_crop_fraction=fraction).eval()(x)
    theirs = v2.Compose([v2.Resize(round(14 / fraction)), v2.CenterCrop(14)])
    assert_matches(y, torch.stack([theirs(photo.double()) for photo in x]))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("size", [(375, 500), (20, 400)], ids=["photo", "often falls back"])
def test_boxes_are_distributed_as_torchvisions(size):
    ours = draw_boxes(whole([size], (9, 9)).expand(4000, -1, -1), [0.03, 1.0], [3 / 4, 4 / 3])[:, :, :2].flatten(1)
    crop, image = v2.RandomResizedCrop(9, (0.03, 1)), [torch.empty(1, *size)]
    drawn = [crop.make_params(image) for _ in range(1500)]
    theirs = torch.tensor([[box[name] for name in ("top", "height", "left", "width")] for box in drawn])
    levels = torch.arange(501)[:, None, None]
    assert ((ours <= levels).float().mean(1) - (theirs <= levels).float().mean(1)).abs().max() < 0.06
    assert (ours[:, ::2] >= 0).all() and (ours[:, ::2] + ours[:, 1::2] <= torch.tensor(size)).all()


@given(data=st.data())
@settings(max_examples=10)
def test_random_sizes(device, data):
    sides = st.tuples(st.integers(1, 40), st.integers(1, 90))
    x = photos(*data.draw(st.lists(sides, min_size=1, max_size=4)), channels=data.draw(st.sampled_from([1, 2, 3])))
    module = ImageAugment(
        output_size=data.draw(st.tuples(st.integers(4, 35), st.integers(4, 35))),
        resized_crop_scale=data.draw(st.sampled_from([None, (0.01, 1)])),
        interpolation_order=data.draw(st.sampled_from([1, 1, 0])),
        antialias=data.draw(st.sampled_from([True, True, False])),
        **FLIPS,
    ).train(data.draw(st.booleans()))
    x = [photo.to(device) for photo in x]
    expected = in_float64(module, x)
    assert_matches(module(x), expected, scale=255)


@pytest.mark.parametrize(
    "options",
    [
        {**CROP, **FLIPS, **COLOUR, "rescale": 1 / 255, "mean": 0.5, "std": (0.2, 0.3, 0.4), "erase_p": 0.8},
        {**CROP, "rotation_range": 30, "crop_padding": 2},
        {"output_size": (7, 30), "crop_size": 20, "rotation_range": 30, **FLIPS},
    ],
    ids=["with later steps", "before a warp", "after a warp"],
)
def test_a_batch_with_indices(device, options):
    x, module = images(4, 3, 23, 29, device=device), ImageAugment(**options)
    expected = in_float64(module, x, [3, 0, 3])
    assert_matches(module(x, [3, 0, 3]), expected, scale=8 * float(expected.abs().max()))  # steep edges


@pytest.mark.parametrize(("form", "indices"), [(torch.clone, None), (torch.clone, [4, 0, 4, 1, 2]), (list, None)])
def test_a_resize_and_a_warp_take_a_batch_in_parts(monkeypatch, form, indices):
    x, module = form(images(5, 3, 23, 29)), ImageAugment(30, **CROP, **FLIPS, policy="rand", erase_p=0.5)
    masks, results = form(torch.randint(9, (5, 23, 29))), []
    for values in (2**20, 3 * 19 * 11 * 2):
        monkeypatch.setattr("fastreg.ops.augment.launches._PART_VALUES", values)
        with torch.random.fork_rng(), fastreg.backend("numba"):
            results.append(module(x, indices, masks=masks))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_crop_is_taken_before_it_is_shrunk():
    x = images(2, 3, 12, 16)
    y = ImageAugment(crop_size=(8, 10), output_size=4).eval()(x)
    assert_matches(y, F.interpolate(x[..., 2:10, 3:13].double(), 4, mode="bilinear", antialias=True))


def test_a_flat_image_stays_flat_and_nan_stays_near(device):
    x = torch.full((2, 3, 31, 67), 200.3, device=device)
    x[1, 0, 0, 0] = math.nan
    y = ImageAugment(output_size=(7, 9))(x)
    assert y[1, 0, 0, 0].isnan() and (y.flatten() != x[0, 0, 0, 0]).sum() == 1


def test_lists_batches_layouts_and_threads_agree():
    x, module = images(5, 3, 70, 90, layout=torch.channels_last), ImageAugment(**{**CROP, "output_size": 60}, **FLIPS)
    threads, results = torch.get_num_threads(), []
    try:
        for count, batch in [(1, x), (2, x), (2, list(x)), (1, tuple(x.contiguous())), (2, x.mT.contiguous().mT)]:
            torch.set_num_threads(count)
            torch.manual_seed(0)
            with fastreg.backend("numba"):
                results.append(module(batch, [4, 1, 4]))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)
    assert [y.is_contiguous(memory_format=torch.channels_last) for y in results] == [True, True, True, False, False]


def test_lists_in_other_forms():
    x = photos((5, 6), (7, 4))
    module = ImageAugment(output_size=3, featurewise_center=True, data_format="channels_last")
    y = module.fit([photo.permute(1, 2, 0) for photo in x])(
        [x[0].permute(1, 2, 0), None, x[1].permute(1, 2, 0)], [0, 2]
    )
    plain = ImageAugment(output_size=3)(x)
    assert_matches(y, (plain - plain.mean((0, 2, 3), keepdim=True)).permute(0, 2, 3, 1), scale=255)
    assert ImageAugment(output_size=3)(x, []).shape == (0, 3, 3, 3)
    assert torch.equal(ImageAugment()([x[0], x[0]]), torch.stack([x[0], x[0]]).float())


def test_gradients_reach_a_list():
    x = [torch.rand(1, *size, dtype=torch.float64, requires_grad=True) for size in [(7, 5), (4, 9)]]
    module = ImageAugment(output_size=3, resized_crop_scale=(0.3, 1))
    assert torch.autograd.gradcheck(lambda *x: torch.manual_seed(0) and module(x), x, fast_mode=True)


def test_a_list_is_checked_at_every_call():
    class Tagged(torch.Tensor):
        pass

    x, module = photos((7, 5), (4, 9)), ImageAugment(output_size=3)
    with fastreg.backend("numba"):
        assert torch.equal(module([photo.as_subclass(Tagged) for photo in x]), module(x))
        with pytest.raises(fastreg.BackendError, match="float64"):
            module([photo.double() for photo in x])
        x[1] = x[1].clone()
        x[1].untyped_storage().resize_(4 * 9 * 3 - 1)
        with pytest.raises(RuntimeError, match="freed or resized"):
            module(x)


def test_boxes_are_clamped_to_the_image(device):
    from fastreg.augment.stages import Images as Like
    from fastreg.augment.stages import plan_stages

    surrounded = torch.full((3, 3, 9, 9), math.nan, device=device)
    x = surrounded[1:2, :, 2:-2, 2:-2].fill_(7)
    stage = plan_stages(ImageAugment(**CROP), Like.like(x), True).main
    for number in (-(2**62), 0, 6, 2**62):
        assert (augment(stage, Images(x, boxes=torch.full((1, 2, 4), number, device=device)))[0] == 7).all()


def test_a_pickle_without_the_newer_options():
    module, x = ImageAugment(30), images(2, 3, 5, 5)
    with torch.random.fork_rng():
        expected = module(x)
    for name in ("antialias", "resized_crop_scale", "policy", "hue_range", "mask_fill"):
        delattr(module, name)
    loaded = pickle.loads(pickle.dumps(module))
    assert torch.equal(loaded(x), expected) and repr(loaded) == "ImageAugment(rotation_range=30.0)"


P = torch.zeros(3, 4, 5, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("options", "x", "error", "message"),
    [
        ({}, [], ValueError, "empty list"),
        ({}, [P, P[:, 1:]], ValueError, "sizes differ need an output_size"),
        (CROP, [P, P[:1]], ValueError, r"images\[1\] has 1 channels .* the first has 3"),
        (CROP, [P, P.float()], ValueError, r"images\[1\] has 3 channels of torch.float32"),
        (CROP, [P, P[0]], ValueError, r"images\[1\] has to be \[C, H, W\]"),
        (CROP, [P, P[:, :0]], ValueError, r"images\[1\] has to have 1 to"),
        (CROP, [P.numpy()], TypeError, r"images\[0\] .* ndarray"),
        ({"output_size": 2, "crop_size": 3}, [P], ValueError, "crop_size .* a list"),
        ({**CROP, "crop_size": 3}, P[None], ValueError, "crop_size .* resized_crop_scale"),
        ({"resized_crop_scale": (0.5, 1)}, P[None], ValueError, "needs an output_size"),
        ({"policy": "rand"}, P[None].float(), ValueError, "value_range"),
        ({"policy": "rand"}, P[None, :2], ValueError, "1 or 3 channels"),
    ],
)
def test_bad_calls_use_no_random_numbers(options, x, error, message):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        ImageAugment(10, **options)(x)
    assert torch.equal(torch.get_rng_state(), state)
