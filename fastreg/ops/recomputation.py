"""Refuses to recompute a checkpoint with other random numbers than its forward pass had.

A checkpoint rewinds the generator, but cannot bring back a `fastreg.backend` block that has ended. The generator's
state is the same in both passes, so it identifies a draw. Forward notes which backend drew from each state, and the
recomputation is checked against that.
"""

import torch

from fastreg import torch_internals as internals

_KEPT = 1 << 14  # how many draws are remembered: far more than one step has
_drawn_by: dict[int, str] = {}


@internals.uncompiled
def check_draw(backend: str, device: torch.device) -> None:
    """Notes the backend in forward, and checks it in backward. Call it just before any draw inside a checkpoint."""
    if device.type not in ("cpu", "cuda") or internals.torch_is_watched():
        return
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # the state cannot be read then
        return
    state = torch.get_rng_state() if device.type == "cpu" else torch.cuda.get_rng_state(device)
    draw = hash((device, state.numpy().tobytes()))
    if not internals.in_backward():
        if len(_drawn_by) >= _KEPT:
            _drawn_by.clear()
        _drawn_by[draw] = backend
    elif ((first := _drawn_by.get(draw, backend)) == "torch") != (backend == "torch"):  # all kernels draw alike
        raise RuntimeError(
            f"this checkpoint drew its random numbers on the {first} backend, and would draw others on {backend}: "
            "call backward() inside the same fastreg.backend block as the forward pass"
        )
