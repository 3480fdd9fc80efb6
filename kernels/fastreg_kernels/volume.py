"""What the volume kernels compute. They run on the CPU only, on one [D, H, W] channel at a time.

The two gathers read any strides, and write a contiguous patch:

- `sample(x, warp, cval, gain, shift, y)` writes gain * x + shift to a float32 y, with x interpolated trilinearly.
- `follow(labels, warp, fill, y)` writes the nearest label. Both tensors have one integer dtype.

The other steps change a contiguous float32 patch in place, and return it:

- `add_noise(y, deviation, seed)` adds the normals of `fastreg_kernels.noise`.
- `filtered(y, bands)` applies a band matrix along each axis. A band is [2r + 1, n], and output i is the sum over t of
  band[t, i] * y[i + t - r]. Taps outside the axis have weight 0, and a tap of weight 0 is not read.
- `contrast(y, factor)` scales the distance from the mean, and clips to the old range.
- `gamma(y, exponent, inverted)` maps the range to [0, 1], or to [1, 0] if inverted, raises it to the exponent, and
  restores the mean and the deviation.
"""

from typing import NamedTuple

from torch import Tensor

FIELD_TAPS = 4


class Field(NamedTuple):
    """A smooth displacement, known along every few rows of the patch and interpolated between them.

    At slice d and row h it is the sum over i and j of weights[d, i] * weights[D + h, j] * rows[first[d] + i,
    first[D + h] + j].
    """

    rows: Tensor  # float32 [slices, rows, 3, W]: along the volume's three axes
    first: Tensor  # int64 [D + H]
    weights: Tensor  # [D + H, FIELD_TAPS]


class Warp(NamedTuple):
    """Voxel (d, h, w) of the patch shows the volume at matrix @ (d, h, w, 1), plus the field."""

    matrix: list[list[float]]  # 3 x 4
    field: Field | None
    fill: int  # a fill mode of `fastreg_kernels.augment`
    exact: bool  # whether it only crops and flips, so that nothing is interpolated
