"""The random stream and the four elementwise perturbations, as both backends implement them.

The stream is Philox4x32-10. Its key is the low and the high half of a one-element int64 seed tensor, and block b has
the counter (low half of b, high half of b, 0, 0). Element e is the e-th in memory of a dense tensor.

- Masks: e takes word (e % 8) // 2 of block e // 8, rotated by 16 bits if e is odd, and is kept if that is at least
  the threshold.
- Normals: block e // 4 holds two pairs of words (a, b). With r = sqrt(-2 ln((a + 1/2) / 2^32)) and t = 2 pi b / 2^32,
  a pair gives r cos t and then r sin t. They are computed in float32 for every dtype.
"""

import math
from typing import NamedTuple

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

MASKED = ("dropout", "alpha_dropout")
GAUSSIAN = ("gaussian_noise", "gaussian_dropout")

_SELU_SATURATION = 1.7580993408473766


class Terms(NamedTuple):
    """The run-time numbers of a perturbation, with z a standard normal.

    dropout           y = x * (scale if kept else 0)
    alpha_dropout     y = x * (scale if kept else 0) + (kept_shift if kept else dropped_shift)
    gaussian_noise    y = x + scale * z
    gaussian_dropout  y = x * (1 + scale * z)

    A dropped element is multiplied by zero, so a dropped infinity or NaN gives NaN.
    """

    scale: float = 1.0
    threshold: int = 0
    kept_shift: float = 0.0
    dropped_shift: float = 0.0


def terms(kind: str, amount: float) -> Terms:
    """`amount` is the standard deviation for "gaussian_noise" and the probability of dropping otherwise."""
    if not kind:
        return Terms()
    if kind == "gaussian_noise":
        return Terms(float(amount))
    if kind == "gaussian_dropout":
        return Terms(math.sqrt(amount / (1 - amount)))
    threshold = min(round(amount * 2**32), 2**32 - 1)
    if amount == 1:
        return Terms(0.0, threshold)
    if kind == "dropout":
        return Terms(1 / (1 - amount), threshold)
    # Klambauer et al. 2017: dropped units saturate, then an affine map restores zero mean and unit variance.
    scale = ((_SELU_SATURATION**2 * amount + 1) * (1 - amount)) ** -0.5
    return Terms(scale, threshold, _SELU_SATURATION * scale * amount, _SELU_SATURATION * scale * (amount - 1))
