"""The random stream, as both backends implement it. `steps.perturbations` says what is done with it.

The stream is Philox4x32-10. Its key is the low and the high half of a one-element int64 seed tensor, and block b has
the counter (low half of b, high half of b, 0, 0). Element e is the e-th in memory of a dense tensor.

- Masks: e takes word (e % 8) // 2 of block e // 8, rotated by 16 bits if e is odd, and is kept if that is at least
  the threshold.
- Normals: block e // 4 holds two pairs of words (a, b). With r = sqrt(-2 ln((a + 1/2) / 2^32)) and t = 2 pi b / 2^32,
  a pair gives r cos t and then r sin t. They are computed in float32 for every dtype.
"""

from fastreg_kernels.steps.perturbations import TABLE, Terms, perturbation

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

MASKED = tuple(name for name, row in TABLE.items() if row.masked)
GAUSSIAN = tuple(name for name, row in TABLE.items() if row.gaussian)


def terms(kind: str, amount: float) -> Terms:
    """`amount` is the standard deviation for "gaussian_noise" and the probability of dropping otherwise."""
    return perturbation(kind).terms(amount)
