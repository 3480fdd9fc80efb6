"""ImageAugment: Keras's ImageDataGenerator transforms, and more, as one module over a batch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from fastreg.augment import checks, statistics
from fastreg.augment.stages import Images, Stages, fixed_stage, plan_stages
from fastreg.ops import route
from fastreg.ops.augment import augment
from fastreg.ops.dropout import perturb
from fastreg.ops.layout import memory_format

Interval = tuple[float, float]
Sides = int | tuple[int, int]

_FITTED = ("fitted_mean", "fitted_std", "fitted_whitening")
_FIT_BATCH_VALUES = 2**22
_CACHED_SHAPES = 256


class ImageAugment(torch.nn.Module):
    """Transforms each image of a uint8 or float batch with random parameters of its own.

    The options are listed in the order of their steps; those that Keras's ImageDataGenerator has keep its names and
    meanings. In eval mode only the deterministic steps apply: a centre crop, resizing, the preprocessing function and
    normalisation. Options are attributes, and may be changed between calls.
    """

    fitted_mean: Tensor | None
    fitted_std: Tensor | None
    fitted_whitening: Tensor | None
    _stages: dict[tuple, Stages]

    if TYPE_CHECKING:  # the options

        def __getattr__(self, name: str) -> Any: ...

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
        crop_size: Sides | None = None,
        crop_padding: Sides = (0, 0),
        output_size: Sides | None = None,
        horizontal_flip: bool = False,
        vertical_flip: bool = False,
        channel_shift_range: float = 0,
        brightness_range: Interval | None = None,
        contrast_range: Interval | None = None,
        saturation_range: Interval | None = None,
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
        data_format: str = "channels_first",
        dtype: torch.dtype | None = None,
    ) -> None:
        arguments = locals()
        super().__init__()
        for name in checks.OPTIONS:
            setattr(self, name, arguments[name])
        for name in _FITTED:
            self.register_buffer(name, None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in checks.OPTIONS:
            value = checks.OPTIONS[name](name, value)
            self._stages = {}
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_stages": {}}

    def forward(self, images: Tensor, indices: Tensor | Sequence[int] | None = None) -> Tensor:
        """Augment `images`, or `images[indices]` without first copying them out. The result is a new tensor."""
        x = checks.channels_first(images, self.data_format)
        chosen = None if indices is None else checks.positions("indices", indices, x.shape[0], x.device)
        stages = self._planned(x)
        mean, std = self._normalisation(stages, x)
        y = self._transform(stages, x, chosen, mean, std)
        if self.zca_whitening:
            y = self._whiten(y, stages)
        if self.training and self.noise_std:
            y = perturb(y, "gaussian_noise", self.noise_std, inplace=True)
        return checks.as_given(y, self.data_format)

    def apply_transform(self, images: Tensor, transform_parameters: Mapping[str, Any]) -> Tensor:
        """Transform every image by the same given values, as Keras's method of this name does one image.

        The keys are theta, tx, ty, shear, zx, zy, flip_horizontal, flip_vertical, channel_shift_intensity, brightness,
        contrast and saturation. tx and zx act along the width. Nothing is cropped, resized or normalised.
        """
        x = checks.channels_first(images, self.data_format)
        return checks.as_given(augment(fixed_stage(self, Images.like(x), transform_parameters), x), self.data_format)

    @torch.no_grad()
    def fit(self, images: Tensor, augment: bool = False, rounds: int = 1) -> Self:
        """Take the featurewise statistics, and the ZCA matrix if it is needed, from the images as they reach that step.

        With `augment`, they are taken from `rounds` randomly transformed copies.
        """
        x = checks.channels_first(images, self.data_format)
        rounds = checks.number(1, whole=True)("rounds", rounds)
        if not len(x):
            raise ValueError("cannot fit on an empty batch")
        stages = plan_stages(self, Images.like(x), training=augment, fitting=True)
        parts = x.split(max(1, _FIT_BATCH_VALUES // (x.shape[1] * stages.main.height * stages.main.width)))
        batches = (self._transform(stages, part) for _ in range(rounds if augment else 1) for part in parts)
        measured = statistics.measure(batches, self.zca_epsilon if self.zca_whitening else None)
        for name, value in zip(_FITTED, measured, strict=True):
            setattr(self, name, None if value is None else value.to(stages.main.dtype))
        return self

    def extra_repr(self) -> str:
        defaults = inspect.signature(ImageAugment).parameters.values()
        options = ((option.name, getattr(self, option.name), option.default) for option in defaults)
        return ", ".join(f"{name}={value!r}" for name, value, default in options if value != default)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for name in _FITTED:  # a module that was never fitted has no buffers to load into
            if prefix + name in state_dict and getattr(self, name) is None:
                setattr(self, name, torch.empty_like(state_dict[prefix + name]))
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _planned(self, x: Tensor) -> Stages:
        if route.intercepted() or route.is_traced(x):  # tensors that are made while tracing must not be kept
            return plan_stages(self, Images.like(x), self.training)
        key = (x.shape[1:], x.dtype, x.device, self.training)
        stages = self._stages.get(key)
        if stages is None:
            with torch.inference_mode(False):
                stages = plan_stages(self, Images.like(x), self.training)
            if len(self._stages) < _CACHED_SHAPES:  # none is evicted: a CUDA graph may still read its vectors
                self._stages[key] = stages
        return stages

    def _normalisation(self, stages: Stages, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The mean to subtract from each channel, and the deviation to divide it by."""
        if not (self.featurewise_center or self.featurewise_std_normalization or self.zca_whitening):
            return stages.mean, stages.std
        mean, std, whitening = self.fitted_mean, self.fitted_std, self.fitted_whitening
        if mean is None or std is None or (self.zca_whitening and whitening is None):
            raise RuntimeError("the featurewise options and zca_whitening need statistics: call fit(images) first")
        if mean.shape != (x.shape[1],) or std.shape != mean.shape:
            raise ValueError(f"the statistics were fitted on {len(mean)} channels, but the images have {x.shape[1]}")
        features = x.shape[1] * stages.main.height * stages.main.width
        if self.zca_whitening and whitening is not None and len(whitening) != features:
            raise ValueError(f"zca_whitening was fitted on images of {len(whitening)} values, but got {features}")
        scaled = self.featurewise_std_normalization and not self.zca_whitening
        return mean.to(x.device, stages.main.working), std.to(x.device, stages.main.working) if scaled else None

    def _transform(self, stages: Stages, x: Tensor, indices: Tensor | None = None, *affine: Tensor | None) -> Tensor:
        if stages.before_function is not None:
            x, indices = augment(stages.before_function, x, indices), None
            given = checks.as_given(x, self.data_format)
            for position in range(len(given)):
                result = self.preprocessing_function(given[position].clone())
                if not isinstance(result, Tensor) or result.shape != given.shape[1:]:
                    got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
                    shape = list(given.shape[1:])
                    raise ValueError(f"preprocessing_function has to return a tensor of shape {shape}, but gave {got}")
                given[position] = result
        return augment(stages.main, x, indices, *affine)

    def _whiten(self, x: Tensor, stages: Stages) -> Tensor:
        assert self.fitted_whitening is not None
        with torch.autocast(x.device.type, enabled=False):
            y = (x.flatten(1) @ self.fitted_whitening.to(x)).view(x.shape)
        if stages.after_whitening is not None:
            y = augment(stages.after_whitening, y)
        return y.to(stages.dtype).contiguous(memory_format=memory_format(x))
