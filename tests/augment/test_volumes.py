"""VolumeAugment against grid_sample, SciPy and batchgeneratorsv2 in float64, and as users meet it."""

import copy
import math
import pickle
from functools import partial
from random import Random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import fastreg
from fastreg.augment import VolumeAugment
from fastreg.augment.volume_draws import draw_channels, draw_warp
from fastreg_kernels.augment import FILL_MODES
from tests.augment.oracle import in_float64
from tests.support import needs_gpu

GEOMETRY = {"rotation_range": 180, "zoom_range": (0.5, 2), "elastic": (2, 3), "flip_axes": (0, 1, 2)}
INTENSITY = {
    "noise_std": (0, 0.3),
    "blur_range": (0.3, 2),
    "brightness_range": (0.5, 1.5),
    "contrast_range": (0.5, 1.5),
    "low_resolution_range": (0.2, 1),
    "gamma_range": (0.7, 1.5),
    "inverted_gamma_p": 1,
}
assert_close = partial(torch.testing.assert_close, rtol=0, check_dtype=False)


@pytest.fixture(params=["numba", "torch"])
def implementation(request):
    with fastreg.backend(request.param):
        yield


def coordinates(*size, count=1):
    axes = [torch.arange(side, dtype=torch.float64) for side in size]
    return torch.stack(torch.meshgrid(axes, indexing="ij")).expand(count, -1, -1, -1, -1)


def positions(module, size, count=1):
    """Where the module's next call reads volumes of this size, which it finds by warping their coordinates."""
    probe = copy.deepcopy(module)
    probe.fill_mode = "nearest"
    return in_float64(probe, coordinates(*size, count=count))


def test_values_match_grid_sample(implementation):
    x, labels = torch.randn(2, 2, 21, 30, 25), torch.randint(9, (2, 21, 30, 25))
    module = VolumeAugment((10, 19, 37), **GEOMETRY, fill_mode="nearest")
    grid = (positions(module, x.shape[2:], 2).movedim(1, -1) / torch.tensor([20, 29, 24]) * 2 - 1).flip(-1)
    y, followed = module(x, masks=labels)
    assert_close(y, F.grid_sample(x.double(), grid, align_corners=True), atol=1e-4)
    nearest = F.grid_sample(labels[:, None].double(), grid, "nearest", align_corners=True)[:, 0]
    assert followed.dtype == torch.int64 and (followed != nearest).float().mean() < 1e-3  # near a tie


@pytest.mark.parametrize("fill_mode", FILL_MODES)
def test_fill_modes_match_scipy(implementation, fill_mode):
    ndimage = pytest.importorskip("scipy.ndimage")
    x = torch.randn(1, 1, 7, 9, 12)
    module = VolumeAugment(18, rotation_range=90, zoom_range=0.3, fill_mode=fill_mode, cval=-7, mask_fill=-3)
    with torch.random.fork_rng():
        matrix = np.array(
            draw_warp(module, Random(int(torch.randint(2**63 - 1, (1,)))), (7, 9, 12), (18,) * 3, None).matrix
        )
    labels = torch.arange(x.numel()).view(x.shape)
    y, followed = module(x, masks=labels)
    scipy = partial(ndimage.affine_transform, matrix=matrix, output_shape=(18,) * 3, mode=fill_mode)
    assert_close(y[0, 0].numpy(), scipy(x[0, 0].double().numpy(), order=1, cval=-7), atol=1e-4)
    assert (followed[0, 0].numpy() != scipy(labels[0, 0].numpy(), order=0, cval=-3)).mean() < 1e-3


@pytest.mark.parametrize("size", [(9, 14, 75), (1, 2, 3)])
def test_blur_matches_scipy(implementation, size):
    ndimage = pytest.importorskip("scipy.ndimage")
    x = torch.randn(1, 1, *size)
    y = VolumeAugment(blur_range=(1.3, 1.3), spacing=(2, 1, 1))(x)
    assert_close(
        y[0, 0].numpy(), ndimage.gaussian_filter(x[0, 0].double().numpy(), (0.65, 1.3, 1.3), mode="mirror"), atol=1e-6
    )


def test_intensities_match_batchgenerators(implementation):
    pytest.importorskip("batchgeneratorsv2")
    from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
    from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
    from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
    from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform

    x = torch.randn(2, 13, 21, 35) + torch.tensor([0, 5]).view(2, 1, 1, 1)
    for options, theirs in [
        ({"brightness_range": (1.2, 1.2)}, MultiplicativeBrightnessTransform(1.2, False)),
        ({"contrast_range": (1.25, 1.25)}, ContrastTransform(1.25, True, False)),
        ({"gamma_range": (0.7, 0.7)}, GammaTransform(0.7, 0, False, 1, 1)),
        ({"gamma_range": (1.5, 1.5), "gamma_p": 0, "inverted_gamma_p": 1}, GammaTransform(1.5, 1, False, 1, 1)),
        ({"low_resolution_range": (0.55, 0.55)}, SimulateLowResolutionTransform(0.55, False, True, None)),
    ]:
        assert_close(VolumeAugment(**options)([x])[0], theirs(image=x.double())["image"], atol=1e-5)


@given(data=st.data())
def test_kernels_match_float64(data):
    sides = st.tuples(st.integers(1, 12), st.integers(1, 20), st.integers(1, 70))
    pool = {**GEOMETRY, **INTENSITY, "spacing": (3, 1, 1.2), "mean": (1, -2), "std": 2, "cval": 3}
    del pool["gamma_range"]  # below 1 it magnifies rounding errors without bound
    options = {name: pool[name] for name in data.draw(st.sets(st.sampled_from(sorted(pool))))}
    module = VolumeAugment(
        data.draw(sides), **options, fill_mode=data.draw(st.sampled_from(FILL_MODES[::2])), gamma_range=(1, 2)
    )
    view = data.draw(st.sampled_from([torch.clone, lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)]))
    torch.manual_seed(data.draw(st.integers(0, 99)))
    x = [view(torch.randn(2, *data.draw(sides))) for _ in range(2)]
    labels = [view(torch.randint(99, (1, *each.shape[1:]))) for each in x]
    expected = in_float64(module, x, masks=labels)
    with fastreg.backend("numba"):
        y, followed = module(x, masks=labels)
    assert_close(y, expected[0], atol=3e-4)
    assert (followed != expected[1]).sum() <= 2 + followed.numel() // 1000


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16, torch.int32, torch.bfloat16, torch.float16])
def test_dtypes(implementation, dtype):
    limits = (-99, 99) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    x = torch.randint(*limits, (1, 1, 5, 6, 20)).to(dtype)
    for module in (VolumeAugment(rotation_range=20), VolumeAugment((5, 8, 18), flip_axes=2)):
        with torch.random.fork_rng():
            expected = module(x.float())
        y = module(x)
        assert y.dtype == (dtype if dtype.is_floating_point else torch.float32) and torch.equal(y, expected.to(y.dtype))


@pytest.mark.parametrize(
    ("dtype", "fill"), [(torch.bool, 1), (torch.uint8, 255), (torch.int64, 2**60 + 1), (torch.float32, -0.5)]
)
def test_crops_and_flips_are_exact_and_masks_keep_their_dtype(implementation, dtype, fill):
    x, labels = (
        torch.randn(1, 1, 4, 5, 40),
        torch.randint(2 if dtype == torch.bool else 200, (1, 2, 4, 5, 40)).to(dtype),
    )
    x[0, 0, 1, 2, 9] = math.nan
    module = VolumeAugment((6, 3, 21), flip_axes=(0, 2), cval=9, mask_fill=fill)
    y, followed = module(list(x) * 30, masks=list(labels) * 30, centers=torch.tensor([[2, 2, 12]] * 30))
    border = torch.full((2, 1, 3, 21), fill, dtype=dtype)
    patch, mask = (
        F.pad(x[0, :, :, 1:4, 2:23], (0, 0, 0, 0, 1, 1), value=9),
        torch.cat((border, labels[0, :, :, 1:4, 2:23], border), 1),
    )
    flips = [(), (1,), (3,), (1, 3)]
    found = [next(f for f in flips if torch.equal(each.nan_to_num(77), patch.flip(f).nan_to_num(77))) for each in y]
    assert set(found) == set(flips) and followed.dtype == dtype
    assert torch.equal(followed, torch.stack([mask.flip(f) for f in found]))


def test_random_crops_reach_every_place_and_eval_takes_the_centre(implementation):
    module, x = VolumeAugment.nnunet((2, 3, 5), mean=(1, 2, 3), std=2, rescale=4), coordinates(4, 5, 5).float()
    corners = VolumeAugment((2, 3, 6), cval=-1)(x.expand(150, -1, -1, -1, -1))[:, :, 0, 0, 1]
    assert corners.unique(dim=0).tolist() == [[d, h, w] for d in range(3) for h in range(3) for w in range(2)]
    state = torch.get_rng_state()
    assert torch.equal(module.eval()(x), (x[:, :, 1:3, 1:4] * 4 - torch.tensor([1, 2, 3]).view(3, 1, 1, 1)) / 2)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_rotation_is_rigid_in_millimetres():
    spacing = torch.tensor([3, 0.8, 1], dtype=torch.float64)
    module = VolumeAugment(2, rotation_range=90, spacing=spacing, zoom_range=(2, 2), zoom_axes=(1, 2))
    y = module(coordinates(30, 30, 30), centers=[(15, 15, 15)])[0] * spacing.view(3, 1, 1, 1)
    edges = torch.stack((y[:, 1, 0, 0], y[:, 0, 1, 0], y[:, 0, 0, 1])) - y[:, 0, 0, 0]
    assert_close(edges @ edges.T, torch.tensor([3, 1.6, 2]).square().diag(), atol=1e-6)
    module = VolumeAugment(rotation_range=(180, 0, 0), fill_mode="nearest")
    y = module(x := coordinates(3, 9, 9))
    assert torch.equal(y[:, 0], x[:, 0]) and not torch.equal(y, x)


def test_an_elastic_field_has_the_deviation_and_smoothness_asked_for():
    x, module = coordinates(50, 60, 60, count=24).float(), VolumeAugment(32, elastic=(2, 4), spacing=(2, 1, 1))
    moves = module(x, centers=[(25, 30, 30)] * 24) - x[:, :, 9:41, 14:46, 14:46]
    assert_close(moves.square().mean((0, 2, 3, 4)).sqrt(), torch.tensor([1, 2, 2]), atol=0.1)
    moves = moves / torch.tensor([1, 2, 2]).view(3, 1, 1, 1)
    for axis, sigma in ((2, 2), (3, 4), (4, 4)):  # white noise under a Gaussian has this autocorrelation
        for lag in (sigma, 2 * sigma):
            found = (moves.narrow(axis, 0, 32 - lag) * moves.narrow(axis, lag, 32 - lag)).mean() / moves.square().mean()
            assert abs(found - math.exp(-((lag / sigma) ** 2) / 4)) < 0.04


def test_draws_are_distributed_as_batchgenerators():
    stats = pytest.importorskip("scipy.stats")
    pytest.importorskip("batchgeneratorsv2")
    from fastreg.bench.groups.volumes import nnunet_steps

    np.random.seed(0)
    count, size, rng, x = 1500, (20, 20, 20), Random(0), torch.zeros(1, 20, 20, 20)
    spatial, *steps, _ = nnunet_steps((2, 2, 2))
    module = VolumeAugment.nnunet(flip_axes=())
    ours = np.array([draw_warp(module, rng, size, size, None).matrix for _ in range(count)])[:, :, :3]
    grids = [spatial.get_parameters(image=x)["grid"] for _ in range(count)]
    theirs = np.array(
        [
            np.eye(3) if g is None else (torch.stack((g[1, 0, 0], g[0, 1, 0], g[0, 0, 1])) - g[0, 0, 0]).flip(1).T * 10
            for g in grids
        ]
    )
    assert stats.ks_2samp(ours.round(4).reshape(-1, 9), theirs.round(4).reshape(-1, 9)).statistic.max() < 0.05

    channels = [draw_channels(module, rng, 1, (4, 4, 4))[0] for _ in range(count)]
    taken = [step for channel in channels for step in channel.steps]
    found = {
        name: [step[1] for step in taken if step[0] == name] for name in ("add_noise", "filtered", "contrast", "gamma")
    }
    found["brightness"] = [channel.gain for channel in channels if channel.gain != 1]
    noise, blur, brightness, contrast, low, inverted, gamma = steps
    for name, peers, key in [
        ("add_noise", [noise], "sigmas"),
        ("filtered", [blur, low], None),
        ("brightness", [brightness], "multipliers"),
        ("contrast", [contrast], "multipliers"),
        ("gamma", [inverted, gamma], "gamma"),
    ]:
        p = sum(peer.apply_probability * peer.transform.p_per_channel for peer in peers)
        assert abs(len(found[name]) / count - p) < 4 * math.sqrt(p / count)
        if key:
            drawn = [float(peers[0].transform.get_parameters(image=x)[key]) for _ in range(600)]
            assert stats.ks_2samp(found[name], drawn).pvalue > 1e-3


def test_noise_and_hostile_values(implementation):
    y = VolumeAugment(noise_std=0.5)(torch.ones(2, 2, 20, 21, 23)).flatten(0, 1).flatten(1)
    assert (y.mean(1) - 1).abs().max() < 0.02 and (y.cov() - torch.eye(4) / 4).abs().max() < 0.02
    x = torch.full((1, 2, 20, 20, 30), 7.0)
    x[0, 1, 0, 0, 0] = math.nan
    y = VolumeAugment(blur_range=(1, 1))(x)
    assert y.isnan().sum() == 5**3
    y = VolumeAugment(contrast_range=(2, 2), gamma_range=(0.5, 0.5))(x)
    assert (y[0, 0] == 7).all() and y[0, 1].isnan().all()
    x = torch.randn(1, 1, 20, 20, 30) + 1e4
    assert abs(VolumeAugment(gamma_range=(2, 2))(x).double().std() - x.double().std()) < 1e-3


def test_only_the_patch_is_read_of_a_huge_memory_map(implementation, tmp_path):
    volume = np.memmap(tmp_path / "scan", np.int16, "w+", shape=(1, 1100, 1500, 1500))  # over 2^31 voxels, all holes
    block = torch.randint(-999, 999, (1, 24, 24, 24), dtype=torch.int16)
    volume[:, 1060:1084, 100:124, 1400:1424] = block.numpy()
    for module in (VolumeAugment(8, rotation_range=30), VolumeAugment(16)):
        with torch.random.fork_rng():
            expected = module([block], centers=[(12, 12, 12)])
        assert_close(module([torch.from_numpy(volume)], centers=[(1072, 112, 1412)]), expected, atol=1)


def test_the_route_never_changes_the_result():
    class Tagged(torch.Tensor):
        pass

    module, x = (
        VolumeAugment((40, 36, 50), **GEOMETRY, **{**INTENSITY, "gamma_range": (1, 2)}, fill_mode="reflect"),
        torch.randn(1, 1, 20, 21, 22),
    )

    def run(function=module, given=x):
        torch.manual_seed(3)
        return function(given)

    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(run())
    finally:
        torch.set_num_threads(threads)
    results += [run(given=x.as_subclass(Tagged)), run(given=list(x)), run(torch.compile(module, backend="eager"))]
    results += [run(pickle.loads(pickle.dumps(module)))]
    assert all(torch.equal(y, results[0]) and type(y) is torch.Tensor for y in results)
    with FlopCounterMode(display=False):
        others = [run()]
    leaf = x.clone().requires_grad_()
    others += [run(given=leaf), run(partial(checkpoint, module, use_reentrant=False), leaf), run(given=x.double())]
    for y in others:
        assert_close(y, results[0], atol=2e-4)
    assert_close(*(torch.autograd.grad(y.square().sum(), leaf)[0] for y in others[1:3]), atol=1e-3)


def test_gradients_and_export():
    module = VolumeAugment(4, **GEOMETRY, **INTENSITY, fill_mode="reflect")
    x = torch.randn(1, 1, 4, 5, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: torch.manual_seed(0) and module(x), x, fast_mode=True)
    assert torch.func.grad(lambda x: module(x).square().sum())(x).isfinite().all()
    x = x.detach().float()
    assert torch.equal(torch.export.export(module.eval(), (x,)).module()(x + 1), module(x + 1))


@needs_gpu
def test_a_gpu_gets_the_same_draws():
    module, x = VolumeAugment(12, **GEOMETRY, **INTENSITY, fill_mode="reflect"), torch.randn(2, 1, 20, 21, 22)
    expected = in_float64(module, x)
    assert_close(module(x.cuda()).cpu(), expected, atol=1e-2)


def test_workers_draw_differently():
    x, module = torch.randn(1, 9, 9, 9), VolumeAugment(4, rotation_range=30)
    module([x])
    loader = DataLoader([x] * 4, batch_size=1, num_workers=2, collate_fn=module, multiprocessing_context="fork")
    assert len(torch.cat([*loader, *loader]).unique(dim=0)) == 8


def test_options_and_empty_batches():
    module = VolumeAugment(4, rotation_range=10, flip_axes=[2, 0])
    assert repr(module) == "VolumeAugment(output_size=(4, 4, 4), rotation_range=(10.0, 10.0, 10.0), flip_axes=(0, 2))"
    y, masks = module(torch.zeros(0, 2, 5, 5, 5), masks=torch.zeros(0, 5, 5, 5, dtype=torch.bool))
    assert y.shape == (0, 2, 4, 4, 4) and masks.shape == (0, 4, 4, 4)
    for name, value in [
        ("output_size", (4, 4)),
        ("output_size", 0),
        ("spacing", (1, 0, 1)),
        ("rotation_range", math.nan),
        ("elastic", 3),
        ("elastic", (3, 0.1)),
        ("flip_axes", (3,)),
        ("gamma_range", (0, 1)),
        ("low_resolution_range", (0.5, 2)),
        ("blur_p", 2),
    ]:
        with pytest.raises(ValueError, match=name):
            setattr(module, name, value)


V = torch.zeros(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("options", "volumes", "others", "error", "message"),
    [
        ({}, V, {}, ValueError, "5-D batch"),
        ({}, [], {}, ValueError, "empty list"),
        ({}, V[None].numpy(), {}, TypeError, "a batch or a list of tensors"),
        ({}, [V.long()], {}, TypeError, r"volumes\[0\] .* torch.int64"),
        ({}, [V, V[0]], {}, ValueError, r"volumes\[1\] has to be \[C, D, H, W\]"),
        ({}, [V, V[:1]], {}, ValueError, r"volumes\[1\] has 1 channels"),
        ({}, [V, V[:, 1:]], {}, ValueError, "need an output_size"),
        ({"output_size": 2000}, [V], {}, ValueError, "smaller output_size"),
        ({"mean": (1, 2, 3)}, [V], {}, ValueError, "3 values"),
        ({}, [V], {"masks": [V, V]}, ValueError, "1 volumes, but 2 masks"),
        ({}, [V], {"masks": [V[0].mT]}, ValueError, r"masks\[0\] has to have shape \[3, 4, 5\]"),
        ({"mask_fill": -1}, [V], {"masks": [V.byte()]}, ValueError, "mask_fill is -1"),
        ({}, [V], {"centers": (1, 1, 1)}, ValueError, "each of the 1 volumes"),
        ({}, [V], {"centers": [(1, 4, 1)]}, ValueError, "outside the volume"),
        ({}, [V], {"centers": [(1, 0.5, 1)]}, TypeError, "whole numbers"),
    ],
)
def test_bad_calls_use_no_random_numbers(options, volumes, others, error, message):
    state = torch.get_rng_state()
    with pytest.raises(error, match=message):
        VolumeAugment(**options)(volumes, **others)
    assert torch.equal(torch.get_rng_state(), state)


def test_freed_storage_and_forced_backends():
    x = V.clone()
    with fastreg.backend("numba"), pytest.raises(fastreg.BackendError, match="float64"):
        VolumeAugment()([x.double()])
    with fastreg.backend("triton"), pytest.raises(fastreg.BackendError, match="Triton"):
        VolumeAugment()([x])
    x.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="freed or resized"):
        VolumeAugment()([x])
