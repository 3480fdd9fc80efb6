"""Boxes, keypoints, float masks and tv_tensors follow their images."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fastreg
from fastreg.augment import ImageAugment
from fastreg.ops.augment import draw_boxes
from tests.augment.oracle import COLOUR, images, in_float64
from tests.support import assert_matches

v2 = pytest.importorskip("torchvision.transforms.v2")
tv = pytest.importorskip("torchvision.tv_tensors")

SIZE = (40, 56)
BOXES = torch.tensor([[4, 6, 20, 30], [25.5, 15, 33, 22.25], [0, 0, 56, 40], [44, 24, 55, 33]])
POINTS = BOXES.view(-1, 2)
CROP = {"output_size": (30, 34), "resized_crop_scale": (0.2, 1)}
WARP = {"rotation_range": 50, "shear_range": 15, "zoom_range": 0.3, "width_shift_range": 0.1, "height_shift_range": 0.1}
FLIPS = {"horizontal_flip": True, "vertical_flip": True}
POLICY = {"policy": "rand", "policy_ops": 3, "policy_magnitude": 7}
RECIPES = {
    "nothing": {},
    "warp": {**WARP, **FLIPS, "crop_size": (36, 44), "crop_padding": 3, "output_size": (50, 60)},
    "warp, then shrink": {**WARP, **FLIPS, "output_size": (20, 28), "preprocessing_function": torch.clone},
    "crop": {**CROP, **FLIPS},
    "crop, warp, policy": {**CROP, **WARP, **FLIPS, **POLICY},
    "policy": POLICY,
}


def tv_boxes(values=BOXES, box_format="XYXY", **options):
    boxes = tv.BoundingBoxes(values, format="XYXY", canvas_size=SIZE, **options)
    return v2.functional.convert_bounding_box_format(boxes, new_format=box_format)


def coordinates(height, width):
    """Each pixel holds its centre's x and y."""
    return torch.stack(torch.meshgrid(torch.arange(width) + 0.5, torch.arange(height) + 0.5, indexing="xy"))


@pytest.mark.parametrize("box_format", ["XYXY", "XYWH", "CXCYWH"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"theta": 25}, {"angle": -25}),
        ({"tx": 7, "ty": -3}, {"translate": [-7, 3]}),
        ({"zx": 0.8, "zy": 0.8}, {"scale": 1.25}),
    ],
)
def test_fixed_transforms_match_torchvision(ours, theirs, box_format):
    given = tv.Image(images(1, 3, *SIZE)), tv_boxes(box_format=box_format), tv.KeyPoints(POINTS, canvas_size=SIZE)
    y, (boxes,), (points,) = ImageAugment().apply_transform(given[0], ours, boxes=[given[1]], keypoints=[given[2]])
    theirs = {"angle": 0, "translate": [0, 0], "scale": 1, "shear": [0, 0], **theirs}
    assert isinstance(y, tv.Image) and isinstance(points, tv.KeyPoints) and boxes.format == given[1].format
    torch.testing.assert_close(boxes, v2.functional.affine(given[1], **theirs), rtol=0, atol=1e-4)
    torch.testing.assert_close(points, v2.functional.affine(given[2], **theirs), rtol=0, atol=1e-4)


def test_flips_match_torchvision():
    flips = {"flip_horizontal": True, "flip_vertical": True}
    _, boxes, points = ImageAugment().apply_transform(images(1, 1, *SIZE), flips, boxes=[BOXES], keypoints=[POINTS])
    assert torch.equal(boxes[0], v2.functional.vflip(v2.functional.hflip(tv_boxes())))
    theirs = v2.functional.vflip(v2.functional.hflip(tv.KeyPoints(POINTS - 0.5, canvas_size=SIZE)))
    assert torch.equal(points[0], theirs + 0.5)  # torchvision flips keypoints as pixel indices


@pytest.mark.parametrize("mode", ["soft", None])
def test_a_resized_crop_matches_torchvision(mode):
    x, given = [tv.Image(images(3, *SIZE))] * 6, tv_boxes(clamping_mode=mode)
    with torch.random.fork_rng():
        crops = draw_boxes(torch.tensor([[[0, 40, 30, 0], [0, 56, 34, 0]]] * 6), [0.2, 1.0], [3 / 4, 4 / 3]).tolist()
    y, masks, boxes = ImageAugment(**CROP)(x, masks=[tv.Mask(x[0][0] // 64 * 1.0)] * 6, boxes=[given] * 6)
    assert isinstance(y, tv.Image) and isinstance(masks, tv.Mask) and masks.unique().tolist() == [0, 1, 2, 3]
    for found, (rows, columns) in zip(boxes, crops, strict=True):
        expected = v2.functional.resized_crop(given, rows[0], columns[0], rows[1], columns[1], [30, 34])
        assert found.canvas_size == (30, 34) and found.clamping_mode == mode
        kept = (expected[:, 2:] > expected[:, :2]).all(1)
        torch.testing.assert_close(found[kept], expected[kept], rtol=0, atol=1e-4)
        assert not (found[~kept, 2:] - found[~kept, :2]).prod(1).any()


@pytest.mark.parametrize("options", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("training", [True, False])
def test_a_keypoint_lands_where_its_pixel_does(options, training):
    module = ImageAugment(**options, fill_mode="constant", mask_fill=-1e6).train(training)
    module.antialias = "resized_crop_scale" not in options  # at most scales it moves a ramp by up to 0.1 pixels
    x, grid = images(12, 3, *SIZE), coordinates(*SIZE).expand(12, -1, -1, -1)
    given = torch.rand(12, 50, 2) * torch.tensor([48, 32]) + 4
    _, seen, points = module(x, masks=grid, keypoints=list(given))
    place = torch.stack(points) / torch.tensor(seen.shape[:1:-1]) * 2 - 1
    found = F.grid_sample(seen, place[:, None], align_corners=False)[:, :, 0].mT
    unfilled = -F.max_pool2d(-seen[:, :1], 5, 1, 2)
    inside = (F.grid_sample(unfilled, place[:, None], align_corners=False)[:, 0, 0] > 0) & (place.abs() < 0.8).all(2)
    errors = (found - given)[inside].abs()
    assert inside.sum() > 60 and errors.median() < 0.03 and errors.quantile(0.98) < 0.1


@given(name=st.sampled_from(sorted(RECIPES)), seed=st.integers(0, 999))
def test_a_box_holds_what_is_left_of_its_object(name, seed):
    torch.manual_seed(seed)
    low = torch.randint(30, (6, 2))
    boxes = torch.cat((low, low + torch.randint(3, 11, (6, 2))), 1)
    centres = coordinates(*SIZE)
    objects = ((centres > boxes[:, :2, None, None]) & (centres < boxes[:, 2:, None, None])).all(1)
    module = ImageAugment(**RECIPES[name], fill_mode="constant")
    _, (masks,), (moved,) = module(images(1, 3, *SIZE), masks=objects[None], boxes=[boxes])
    centres, reach = coordinates(*masks.shape[1:]), 1.5  # each step rounds a mask to the nearest pixel
    held = ((centres > moved[:, :2, None, None] - reach) & (centres < moved[:, 2:, None, None] + reach)).all(1)
    assert moved.dtype == torch.float32 and not (masks & ~held).any()
    assert (moved >= 0).all() and (moved[:, 2:] <= torch.tensor(masks.shape[:0:-1])).all()


def test_a_box_that_has_left_stays_without_area():
    corner = torch.tensor([[0.0, 0, 5, 5], [18, 18, 22, 22]])
    _, (turned,) = ImageAugment().apply_transform(images(1, 1, 40, 40), {"theta": 45}, boxes=[corner])
    assert (turned[:, 2:] > turned[:, :2]).all(1).tolist() == [False, True]
    # Its hull still overlaps the image's corner.
    beside = torch.tensor([[-30.0, 10, -9, 30]])
    _, (turned,) = ImageAugment().apply_transform(images(1, 1, 40, 40), {"theta": 45}, boxes=[beside])
    assert torch.equal(turned[:, 2:], turned[:, :2])
    module = ImageAugment(30, output_size=20, resized_crop_scale=(0.1, 0.1))
    _, boxes = module(images(1, 1, 40, 40), [0] * 50, boxes=[torch.tensor([[-9.0, 0, -1, 40]])])
    assert all(torch.equal(box[:, 2:], box[:, :2]) for box in boxes)


@pytest.mark.parametrize("listed", [False, True])
def test_float_masks_are_interpolated_and_take_no_colour(device, listed):
    options = {**CROP, "rotation_range": 20, "fill_mode": "constant"}
    x, depth = images(2, 3, 19, 23, device=device), torch.randn(2, 2, 19, 23, device=device) * 1e3
    x, depth = (list(x), list(depth)) if listed else (x, depth)
    with torch.random.fork_rng():
        expected = ImageAugment(**options, cval=-2.5)(depth)
    module = ImageAugment(**options, **COLOUR, rescale=0.5, mean=9, erase_p=1, mask_fill=-2.5)
    assert torch.equal(module(x, masks=depth)[1], expected)
    module = ImageAugment(**CROP, **POLICY)
    expected = in_float64(module, x, masks=depth)[1]
    assert_matches(module(x, masks=depth)[1], expected, scale=3e4)


def test_targets_change_no_draw_and_no_route_changes_them():
    module, x = ImageAugment(**RECIPES["crop, warp, policy"]), images(3, 3, *SIZE)
    given = {"masks": x[:, 0].float(), "boxes": [BOXES, BOXES[:0], BOXES[:1]], "keypoints": [POINTS.view(2, 4, 2)] * 3}

    def run(function, **targets):
        torch.manual_seed(1)
        return function(x, **targets), torch.rand(())

    (y, *expected), after = run(module, **given)
    torch.testing.assert_close(run(module), (y, after), rtol=0, atol=0)
    assert [len(each) for each in expected[1]] == [4, 0, 1] and expected[2][0].shape == (2, 4, 2)
    with fastreg.backend("torch"):
        torch.testing.assert_close(list(run(module, **given)[0][1:]), expected, rtol=0, atol=0.02)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    torch.testing.assert_close(list(run(compiled, **given)[0][1:]), expected, rtol=0, atol=0)


@pytest.mark.parametrize("form", [list, torch.clone])
def test_indices_choose_targets(form):
    x, boxes = form(images(3, 1, *SIZE)), [BOXES[:1].long(), torch.tensor([]), tv_boxes(BOXES.int())]
    _, found = ImageAugment(output_size=(80, 112))(x, [2, 1, 0, 2], boxes=boxes)
    assert [each.dtype for each in found] == [torch.int32, torch.float32, torch.float32, torch.int32]
    assert torch.equal(found[0], BOXES.int() * 2) and found[1].shape == (0, 4) and torch.equal(found[2], BOXES[:1] * 2)
    assert ImageAugment(9, output_size=5)(x, [], boxes=boxes)[1] == []


@pytest.mark.parametrize(
    ("targets", "error", "message"),
    [
        ({"boxes": BOXES}, ValueError, "a list of 2"),
        ({"boxes": [BOXES, BOXES.tolist()]}, TypeError, r"boxes\[1\] has to be a tensor"),
        ({"boxes": [BOXES, BOXES[0]]}, ValueError, r"boxes\[1\] has to have shape \[n, 4\]"),
        ({"keypoints": [POINTS, torch.ones(5, 3)]}, ValueError, r"keypoints\[1\] has to have shape \[n, 2\]"),
        ({"keypoints": [POINTS, POINTS.to("meta")]}, ValueError, "is on meta"),
        ({"keypoints": [tv.KeyPoints(POINTS, canvas_size=(56, 40))] * 2}, ValueError, "canvas_size"),
        ({"boxes": [BOXES, tv_boxes(box_format="XYWH")]}, ValueError, "one format"),
        ({"boxes": [tv.BoundingBoxes(torch.ones(1, 5), format="XYWHR", canvas_size=SIZE)] * 2}, ValueError, "upright"),
        ({"masks": torch.zeros(2, *SIZE).long()}, ValueError, "mask_fill is 0.5"),
    ],
)
def test_bad_targets_use_no_random_numbers(targets, error, message):
    x, state = torch.zeros(2, 1, *SIZE), torch.get_rng_state()
    with pytest.raises(error, match=message):
        ImageAugment(**CROP, mask_fill=0.5)(x, **targets)
    assert torch.equal(torch.get_rng_state(), state)
