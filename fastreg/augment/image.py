"""ImageAugment: Keras's ImageDataGenerator transforms, and more, as one module over a batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from fastreg.augment import batches, checks, statistics
from fastreg.augment.batches import Batch
from fastreg.augment.options import WithOptions
from fastreg.augment.passes import run_pass
from fastreg.augment.stages import Images, Stages, box, fixed_stage, plan_stages
from fastreg.ops import augment as ops
from fastreg.ops import route
from fastreg.ops.augment.tables import kept_for_replay, uploaded
from fastreg.ops.draws import draw_seed
from fastreg.ops.dropout import perturb
from fastreg.ops.layout import memory_format
from fastreg_kernels.augment import POLICY, RESIZE

Interval = tuple[float, float]
Sides = int | tuple[int, int]

_FITTED = ("fitted_mean", "fitted_std", "fitted_whitening")
_FIT_BATCH_VALUES = 2**22
_CACHED_SHAPES = 256


class ImageAugment(WithOptions):
    """Transforms each image of a uint8 or float batch with random parameters of its own.

    The options are listed in the order of their steps; those that Keras's ImageDataGenerator has keep its names and
    meanings. In eval mode only the deterministic steps apply: a centre crop, resizing, the preprocessing function and
    normalisation. Options are attributes, and may be changed between calls.
    """

    fitted_mean: Tensor | None
    fitted_std: Tensor | None
    fitted_whitening: Tensor | None
    _stages: dict[tuple, Stages]
    _checks = checks.OPTIONS

    def __init__(
        self,
        rotation_range: float = 0,
        *,
        width_shift_range: float | Sequence[float] = 0,
        height_shift_range: float | Sequence[float] = 0,
        shear_range: float = 0,
        zoom_range: float | Interval = 0,
        fill_mode: str = "nearest",
        cval: float = 0,
        interpolation_order: int = 1,
        antialias: bool = True,
        resized_crop_scale: Interval | None = None,
        resized_crop_ratio: Interval = (3 / 4, 4 / 3),
        eval_crop_fraction: float = 0.875,
        crop_size: Sides | None = None,
        crop_padding: Sides = (0, 0),
        output_size: Sides | None = None,
        horizontal_flip: bool = False,
        vertical_flip: bool = False,
        policy: str | None = None,
        policy_ops: int = 2,
        policy_magnitude: int = 9,
        channel_shift_range: float = 0,
        brightness_range: Interval | None = None,
        contrast_range: Interval | None = None,
        saturation_range: Interval | None = None,
        hue_range: float | Interval = 0,
        grayscale_p: float = 0,
        channel_filter_p: float = 0,
        value_range: Interval | None = None,
        preprocessing_function: Callable[[Tensor], Tensor] | None = None,
        rescale: float | None = None,
        samplewise_center: bool = False,
        samplewise_std_normalization: bool = False,
        featurewise_center: bool = False,
        featurewise_std_normalization: bool = False,
        zca_whitening: bool = False,
        zca_epsilon: float = 1e-6,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        erase_p: float = 0,
        erase_scale: Interval = (0.02, 0.33),
        erase_ratio: Interval = (0.3, 3.3),
        erase_value: float = 0,
        noise_std: float = 0,
        mask_fill: float = 0,
        data_format: str = "channels_first",
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(locals())
        for name in _FITTED:
            self.register_buffer(name, None)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._checks:
            self._stages = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_stages": {}}

    def forward(
        self,
        images: Tensor | Sequence[Tensor],
        indices: Tensor | Sequence[int] | None = None,
        *,
        masks: Tensor | Sequence[Tensor] | None = None,
        boxes: Sequence[Tensor] | None = None,
        keypoints: Sequence[Tensor] | None = None,
    ) -> Any:
        """Augment `images`, or `images[indices]` without first copying them out. The result is a new tensor.

        `images` is a batch, or a list whose sizes may differ, and `masks` is the same. `boxes` and `keypoints` are
        lists with an [n, 4] or [n, 2] tensor for each image. Those that are given follow their image's geometry, and
        come after the images in the result.
        """
        batch, given = batches.checked(self, images, indices, masks, boxes, keypoints)
        like = Images.like(batch.x)
        stages = self._planned(like)
        batch = self._transform(stages, batch, self.training, *self._normalisation(stages, like))
        y = self._whiten(batch.x, stages) if self.zca_whitening else batch.x
        if self.training and self.noise_std:
            y = perturb(y, "gaussian_noise", self.noise_std, inplace=True)
        return batches.as_given(batch._replace(x=y), given, self.data_format)

    def apply_transform(
        self,
        images: Tensor,
        transform_parameters: Mapping[str, Any],
        *,
        masks: Tensor | None = None,
        boxes: Sequence[Tensor] | None = None,
        keypoints: Sequence[Tensor] | None = None,
    ) -> Any:
        """Transform every image by the same given values, as Keras's method of this name does one image.

        The keys are theta, tx, ty, shear, zx, zy, flip_horizontal, flip_vertical, channel_shift_intensity, brightness,
        contrast, saturation and hue. tx and zx act along the width. Nothing is cropped, resized or normalised.
        """
        like = Images.like(checks.channels_first(images, self.data_format))
        batch, given = batches.checked(self, images, None, masks, boxes, keypoints)
        batch = run_pass(fixed_stage(self, like, transform_parameters), batch, ops.Images(batch.x))
        return batches.as_given(batch, given, self.data_format)

    @torch.no_grad()
    def fit(self, images: Tensor | Sequence[Tensor], augment: bool = False, rounds: int = 1) -> Self:
        """Take the featurewise statistics, and the ZCA matrix if it is needed, from the images as they reach that step.

        With `augment`, they are taken from `rounds` randomly transformed copies.
        """
        x = batches.checked(self, images)[0].x
        rounds = checks.number(1, whole=True)("rounds", rounds)
        if not len(x):
            raise ValueError("cannot fit on an empty batch")
        like = Images.like(x)
        stages = plan_stages(self, like, training=augment, fitting=True)
        count = max(1, _FIT_BATCH_VALUES // (like.channels * stages.main.height * stages.main.width))
        parts = [Batch(x[start : start + count]) for start in range(0, len(x), count)] * (rounds if augment else 1)
        transformed = (self._transform(stages, part, augment).x for part in parts)
        measured = statistics.measure(transformed, self.zca_epsilon if self.zca_whitening else None)
        for name, value in zip(_FITTED, measured, strict=True):
            setattr(self, name, None if value is None else value.to(stages.main.dtype))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for name in _FITTED:  # a module that was never fitted has no buffers to load into
            if prefix + name in state_dict and getattr(self, name) is None:
                setattr(self, name, torch.empty_like(state_dict[prefix + name]))
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _planned(self, like: Images) -> Stages:
        if route.intercepted():  # tensors that are made while tracing must not be kept
            return plan_stages(self._fixed_options(), like, self.training)
        stages = self._stages.get((like, self.training))
        if stages is None:
            with torch.inference_mode(False):
                stages = plan_stages(self, like, self.training)
            if len(self._stages) >= _CACHED_SHAPES:
                self._stages = {}
            self._stages[like, self.training] = stages
        return stages

    def _fitted(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A fitted statistic on this device. One that is on the CPU moves to the GPU for good, to save later copies."""
        if device.type == "cuda" and getattr(self, name).is_cpu and not route.intercepted():
            with torch.inference_mode(False):
                setattr(self, name, getattr(self, name).to(device))
        return kept_for_replay(getattr(self, name)).to(device, dtype)

    def _normalisation(self, stages: Stages, x: Images) -> tuple[Tensor | None, ...]:
        """The mean to subtract from each channel, and the deviation to divide it by."""
        if not (self.featurewise_center or self.featurewise_std_normalization or self.zca_whitening):
            return tuple(None if v is None else kept_for_replay(v) for v in (stages.mean, stages.std))
        mean, std, whitening = self.fitted_mean, self.fitted_std, self.fitted_whitening
        if mean is None or std is None or (self.zca_whitening and whitening is None):
            raise RuntimeError("the featurewise options and zca_whitening need statistics: call fit(images) first")
        if mean.shape != (x.channels,) or std.shape != mean.shape:
            raise ValueError(f"the statistics were fitted on {len(mean)} channels, but the images have {x.channels}")
        features = x.channels * stages.main.height * stages.main.width
        if self.zca_whitening and whitening is not None and len(whitening) != features:
            raise ValueError(f"zca_whitening was fitted on images of {len(whitening)} values, but got {features}")
        mean, std = (self._fitted(name, x.device, stages.main.working) for name in _FITTED[:2])
        return mean, std if self.featurewise_std_normalization and not self.zca_whitening else None

    def _boxes(self, batch: Batch, size: tuple[int, int], training: bool) -> Tensor:
        items = batch.x if isinstance(batch.x, list) else [batch.x]
        fraction = self.eval_crop_fraction if self.resized_crop_scale and not training else None
        numbers = tuple([box((int(x.size(-2)), int(x.size(-1))), size, fraction) for x in items])
        boxes = uploaded(numbers, torch.int64, items[0].device).view(-1, 2, 4).expand(batch.length(), -1, -1)
        if self.resized_crop_scale and training:
            return ops.draw_boxes(boxes, list(self.resized_crop_scale), list(self.resized_crop_ratio))
        return boxes

    def _pass(
        self, stage: ops.Stage, stages: Stages, batch: Batch, training: bool, mean: Any = None, std: Any = None
    ) -> Batch:
        boxes = operations = None
        if stage.plan.steps & RESIZE:
            boxes = self._boxes(batch, (stage.height, stage.width), training)
        if stage.plan.steps & POLICY:
            assert stages.operations is not None
            count = self.policy_ops if self.policy == "rand" else 1
            operations = ops.draw_rows(kept_for_replay(stages.operations), batch.length(), count)
        seed = draw_seed(batch.device()) if stage.random else None
        return run_pass(stage, batch, ops.Images(batch.x, batch.indices, mean, std, boxes, operations, None, seed))

    def _transform(self, stages: Stages, batch: Batch, training: bool, mean: Any = None, std: Any = None) -> Batch:
        for stage in (stages.first, stages.before_function):
            if stage is not None:
                batch = self._pass(stage, stages, batch, training)
        if stages.before_function is not None:
            given = checks.as_given(batch.x, self.data_format)
            for position in range(len(given)):
                result = self.preprocessing_function(given[position].clone())
                if not isinstance(result, Tensor) or result.shape != given.shape[1:]:
                    got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
                    shape = list(given.shape[1:])
                    raise ValueError(f"preprocessing_function has to return a tensor of shape {shape}, but gave {got}")
                given[position] = result
        return self._pass(stages.main, stages, batch, training, mean, std)

    def _whiten(self, x: Tensor, stages: Stages) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            y = (x.flatten(1) @ self._fitted("fitted_whitening", x.device, x.dtype)).view(x.shape)
        if stages.after_whitening is not None:
            y, _ = ops.augment(stages.after_whitening, ops.Images(y))
        return y.to(stages.dtype).contiguous(memory_format=memory_format(x))
