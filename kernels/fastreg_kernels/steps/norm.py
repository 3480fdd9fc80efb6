"""The pointwise part of a norm, whatever it reduces over: a channel, a row or a group.

A kernel family finds the statistics, and from them these coefficients. `centred` is x less the centre, which is the
mean rounded to the working precision, so that the subtraction is exact. The shift and the offset make up for that
rounding. With g the gradient of the output and s = 1 / sqrt(variance + eps):

    tilt = -scale * s^2 * mean(g * (x - mean))        offset = -scale * mean(g) - (mean - centre) * tilt
"""

from fastreg_kernels.steps import Value, m


def normalised(centred: Value, scale: Value, shift: Value) -> Value:
    return m.fma(centred, scale, shift)


def norm_gradient(centred: Value, scale: Value, tilt: Value, offset: Value, grad: Value) -> Value:
    return m.fma(grad, scale, m.fma(centred, tilt, offset))
