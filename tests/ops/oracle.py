"""Runs a chain on a kernel and in float64 torch, with the same random numbers, and compares everything."""

import torch

from fastreg.ops.chain import NormState, reference, run_chain
from fastreg.ops.dropout import perturb
from fastreg.ops.layout import memory_format
from fastreg.tools.masks import borrowed_noise
from tests.support import assert_matches

SEED = 7


def norm_state(channels, dtype=torch.float32, device="cpu"):
    """Weights of both signs, and running statistics that are not the defaults."""
    weight, bias, mean = (torch.randn(channels).to(device, dtype) for _ in range(3))
    var = (torch.rand(channels) + 0.5).to(device, dtype)
    return NormState(weight.requires_grad_(), bias.requires_grad_(), mean, var, torch.tensor(3, device=device))


def exact(tensor):
    if tensor is None:
        return None
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)


def unfused_noise(like):
    """The standalone kernel's perturbation for this layout."""
    like = torch.empty_like(like, dtype=torch.float64, memory_format=memory_format(like))
    return lambda y, kind, amount: borrowed_noise(lambda x: perturb(x, kind, amount), like, SEED)(y)


def on_kept_positions(chain, x, state, mask):
    """Torch's BatchNorm of the kept positions alone, and zeros elsewhere. It needs two of them."""
    kept = reference.normalise(chain, x.movedim(1, -1)[mask], state)
    return x.new_zeros(x.movedim(1, -1).shape).index_put((mask,), kept).movedim(-1, 1)


def random_mask(x):
    mask = torch.rand(x.shape[:1] + x.shape[2:]) < 0.6
    mask.view(-1)[torch.randperm(mask.numel())[:2]] = True
    return mask.to(x.device)


def padded(x, mask, value=torch.nan):
    x = x.detach().clone()
    x.movedim(1, -1)[~mask] = value
    return x


def check_chain(chain, x, residual=None, state=None, grad=None, mask=None):
    """Returns the kernel's output and its gradients. A masked chain gets NaN for padding."""
    if state is None:
        parameter_dtype = x.dtype if chain.groups and x.is_cuda else torch.promote_types(x.dtype, torch.float32)
        state = norm_state(x.shape[1], parameter_dtype, x.device) if chain.norm else NormState()
        if chain.norm == "group":
            state = NormState(*state[: 2 if chain.groups else 4])
    if chain.masked:
        mask = random_mask(x) if mask is None else mask
        x = padded(x, mask, 1e4 if chain.pre else torch.nan)  # an activation's derivative would be NaN there
    x = x.detach().requires_grad_()
    if chain.residual and residual is None:
        residual = torch.randn_like(x).requires_grad_()
    slopes = torch.randn(x.shape[1]).to(x.dtype).requires_grad_() if chain.prelu else None
    actual = [x, residual, *state, slopes]
    expected = [exact(t) for t in actual]
    factors = None
    if chain.drop_path:  # all different, so that none can stand in for its neighbour
        factors = (torch.rand(len(x)) + 0.5) * (torch.arange(len(x)) % 3 != 1)
        factors = factors.to(x.device, torch.promote_types(x.dtype, torch.float32))
    steps = unfused_noise(x), on_kept_positions if chain.masked else reference.normalise
    wanted = reference.run(chain, *expected[:2], NormState(*expected[2:7]), *steps, factors, mask, expected[7])
    torch.manual_seed(SEED)
    y = run_chain(chain, x, residual, state, factors=factors, mask=mask, slopes=slopes)
    assert y.dtype == x.dtype
    assert_matches(y, wanted)
    for ours, theirs in zip(actual[4:7], expected[4:7], strict=True):
        if ours is not None:
            assert_matches(ours, theirs, ours.dtype if ours.is_floating_point() else torch.float64)

    grad = torch.randn_like(y) if grad is None else grad
    leaves = [i for i, t in enumerate(actual) if t is not None and t.requires_grad]
    grads = torch.autograd.grad(y, [actual[i] for i in leaves], grad)
    wanted_grads = torch.autograd.grad(wanted, [expected[i] for i in leaves], grad.double())
    for i, ours, theirs in zip(leaves, grads, wanted_grads, strict=True):
        # A gradient may cancel to nothing, so errors are measured against the terms that make it up.
        terms = float(grad.abs().max()) * (1 if i < 2 else (x.numel() / x.shape[1]) ** 0.5)
        assert_matches(ours, theirs, x.dtype, max(terms, float(theirs.nan_to_num(0, 0, 0).abs().max())))
    return y, grads
