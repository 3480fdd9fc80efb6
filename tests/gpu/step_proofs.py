"""Every formula of the tables compiles for a GPU: python -m tests.gpu.step_proofs. It needs none."""

import torch

from benchmarks.gpu import offline
from fastreg_kernels import noise
from fastreg_kernels.chain import ACTIVATIONS, Backward, Chain, Forward
from fastreg_kernels.gpu import chain as kernels


def check_chain(chain, dtype, target):
    x, seed = torch.empty(64, 2**16, dtype=dtype, device="meta"), torch.empty(1, dtype=torch.int64, device="meta")
    forward = Forward(*[None] * len(Forward._fields))._replace(x=x, seed=seed, y=x)
    backward = Backward(*[None] * len(Backward._fields))._replace(grad_y=x, x=x, seed=seed, grad_x=x)
    with offline.capture(target) as launches:
        kernels.prepare_forward(chain, forward)(forward, None)
        kernels.prepare_backward(chain, backward)(backward, None)
    assert len(launches) == 2
    for launch in launches:
        code = offline.read_code(launch.compiled)
        assert code.spilled_bytes == code.barriers == 0 and set(code.stores) == {128}, f"{chain}: {code}"


def main():
    kinds = (*noise.MASKED, *noise.GAUSSIAN)
    for i, (pre, post) in enumerate(zip(ACTIVATIONS[::2], (*ACTIVATIONS[1::2], ""), strict=False)):
        check_chain(Chain(pre, post=post, noise=kinds[i] if i < len(kinds) else ""), torch.bfloat16, "sm_90")
    check_chain(Chain("elu", post="mish"), torch.float64, "sm_90")
    check_chain(Chain("tanh", post="hardsigmoid"), torch.float32, "gfx942")


if __name__ == "__main__":
    main()
