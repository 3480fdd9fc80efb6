"""The random stream of `fastreg_kernels.noise`, for use inside kernels.

`kept` and `normal` are right for any int32 or int64 offsets. A thread computes each block once if the compiler can see
that its elements share one: build offsets as `vector * V + lane`, with `lane` in `range(V)` along the last axis.
"""

import math

import triton.language as tl
from triton.language.target_info import is_cuda

from fastreg_kernels import noise
from fastreg_kernels.gpu.launch import INTERPRETED, device_function

_ROUNDS = tl.constexpr(noise.PHILOX_ROUNDS)
_MULTIPLIER_0, _MULTIPLIER_1 = map(tl.constexpr, noise.PHILOX_MULTIPLIERS)
_KEY_STEP_0, _KEY_STEP_1 = map(tl.constexpr, noise.PHILOX_KEY_STEPS)
_COMPILED = tl.constexpr(not INTERPRETED)
_RADIANS_PER_UNIT = tl.constexpr(2 * math.pi / 2**32)
_MINUS_TWO_LN_2 = tl.constexpr(-2 * math.log(2))


@device_function
def block(key: tl.tensor, counter: tl.tensor) -> tuple:
    """The four uint32 words of block `counter`, which is not negative. `key` is `tl.load(seed)`."""
    k0, k1 = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    c0, c1 = counter.to(tl.uint32), (counter.to(tl.uint64) >> 32).to(tl.uint32)
    c2 = tl.full(counter.shape, 0, tl.uint32)
    c3 = c2
    if counter.dtype.primitive_bitwidth == 32:
        c1 = c2
    for _ in tl.static_range(_ROUNDS):
        p0, p1 = c0.to(tl.uint64) * _MULTIPLIER_0, c2.to(tl.uint64) * _MULTIPLIER_1  # one wide multiply each
        c0, c2 = (p1 >> 32).to(tl.uint32) ^ c1 ^ k0, (p0 >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = p1.to(tl.uint32), p0.to(tl.uint32)
        k0 = tl.add(k0, _KEY_STEP_0, sanitize_overflow=False)
        k1 = tl.add(k1, _KEY_STEP_1, sanitize_overflow=False)
    return c0, c1, c2, c3


@device_function
def _unsigned(offsets: tl.tensor) -> tl.tensor:
    """The offsets as unsigned, which divide cheaply. A shift would hide from Triton that neighbours share a block."""
    return offsets.to(tl.uint64 if offsets.dtype.primitive_bitwidth == 64 else tl.uint32)


@device_function
def kept(key: tl.tensor, offsets: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Whether the mask keeps the elements at `offsets`."""
    w0, w1, w2, w3 = block(key, _unsigned(offsets) // 8)
    upper = (offsets & 4) != 0
    word = tl.where((offsets & 2) != 0, tl.where(upper, w3, w1), tl.where(upper, w2, w0))
    word = tl.where((offsets & 1) != 0, (word << 16) | (word >> 16), word)
    return word >= threshold.to(tl.uint32)


@device_function
def _approximate(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION + ".approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@device_function
def normal(key: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """The float32 standard normals at `offsets`."""
    w0, w1, w2, w3 = block(key, _unsigned(offsets) // 4)
    upper = (offsets & 2) != 0
    # Read as signed, a word gives u or u - 1, whichever is nearer zero, and an angle within [-pi, pi].
    v = tl.where(upper, w2, w0).to(tl.int32).to(tl.float32) * 2.0**-32 + 2.0**-33
    angle = tl.where(upper, w3, w1).to(tl.int32).to(tl.float32) * _RADIANS_PER_UNIT
    u = tl.where(v < 0, v + 1, v)
    if _COMPILED and is_cuda():  # one instruction each, with absolute errors below 2^-20
        log2, cos, sin = _approximate("lg2", u), _approximate("cos", angle), _approximate("sin", angle)
    else:
        log2, cos, sin = tl.log2(u), tl.cos(angle), tl.sin(angle)
    # Near u = 1 the logarithm has no relative accuracy, so take the series of -2 ln(1 + v).
    square = tl.where(u > 1 - 2.0**-6, v * (v * (v * (-2 / 3) + 1) - 2), log2 * _MINUS_TWO_LN_2)
    return tl.sqrt(square) * tl.where((offsets & 1) != 0, sin, cos)
