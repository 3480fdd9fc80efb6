"""The random stream of `fastreg_kernels.noise`, for staged code."""

from fastreg_kernels.cpu import maths
from fastreg_kernels.cpu.simd import (
    F32,
    I16,
    I32,
    I64,
    LANES,
    Value,
    below_unsigned,
    call,
    interleave,
    iota,
    shuffle,
    splat,
    where,
)
from fastreg_kernels.noise import PHILOX_KEY_STEPS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS

BLOCKS = LANES // 2  # per call: each block takes a 64-bit lane
MASK_SPAN = 8 * BLOCKS  # elements per call
NORMAL_SPAN = 4 * BLOCKS

_LOW = 0xFFFFFFFF


def philox(seed: Value, blocks: Value) -> list[Value]:
    """The four words of each block, in the low halves of 64-bit lanes, where one multiply gives a whole product.

    The high halves hold meaningless bits.
    """
    zero = splat(0, I64, blocks.lanes)
    words = [blocks, blocks >> 32, zero, zero]
    for step in range(PHILOX_ROUNDS):
        keys = (seed + step * PHILOX_KEY_STEPS[0], (seed >> 32) + step * PHILOX_KEY_STEPS[1])
        first, second = (words[0] & _LOW) * PHILOX_MULTIPLIERS[0], (words[2] & _LOW) * PHILOX_MULTIPLIERS[1]
        words = [(second >> 32) ^ words[1] ^ keys[0], second, (first >> 32) ^ words[3] ^ keys[1], first]
    return words


def _paired(a: Value, b: Value) -> Value:
    """The low halves of a and b, in turn."""
    return shuffle([lane - lane % 2 + lane % 2 * LANES for lane in range(LANES)], a.view(I32), b.view(I32))


def kept(seed: Value, position: Value, threshold: Value) -> list[Value]:
    """Masks for the MASK_SPAN elements from `position`, a multiple of 8."""
    words = philox(seed, iota(BLOCKS, I64) + (position >> 3))
    early, late = _paired(*words[:2]).view(I16), _paired(*words[2:]).view(I16)

    def halves(element: int) -> tuple[int, int]:
        block, word = element // 8, element % 8 // 2
        low = word // 2 * 2 * LANES + block * 4 + word % 2 * 2
        return (low + 1, low) if element % 2 else (low, low + 1)

    orders = [[half for e in range(at, at + LANES) for half in halves(e)] for at in range(0, MASK_SPAN, LANES)]
    return [~below_unsigned(shuffle(order, early, late).view(I32), threshold) for order in orders]


def normals(seed: Value, position: Value) -> tuple[Value, Value]:
    """Standard normals, by Box-Muller, for the NORMAL_SPAN elements from `position`, a multiple of 4."""
    words = philox(seed, iota(BLOCKS, I64) + position // 4)  # a signed division, as a vector may start before element 0
    uniform = _paired(words[0], words[2]).to(F32, signed=False) + 0.5
    radius = call("sqrt", maths.log_float32(uniform, -32) * -2)
    cos, sin = maths.cos_sin_of_turn(_paired(words[1], words[3]))
    return interleave(radius * cos, radius * sin)


def normals_at(seed: Value, position: Value) -> Value:
    """One vector of standard normals from any position, at twice the cost per element."""
    both = normals(seed, position & -4)
    shifts = [shuffle(range(shift, shift + LANES), *both) for shift in range(4)]
    return where((position & 2) == 0, where((position & 1) == 0, *shifts[:2]), where((position & 1) == 0, *shifts[2:]))
