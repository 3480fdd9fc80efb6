"""One of two processes: `ranks.py RANK FOLDER`. Each scenario compares it with one process on the whole batch."""

import copy
import importlib.util
import itertools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastreg
from fastreg import nn
from fastreg.ops import memo
from fastreg.ops.launcher import Launcher
from tests.compat.subjects import assert_close, maps, norm, ramp

BACKENDS = [("numba", "numba"), ("numba", "torch"), ("torch", "torch")]
if importlib.util.find_spec("triton"):
    BACKENDS += [("triton", "triton"), ("numba", "triton")]

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


def pair(*layers):
    """These layers synchronised, and a stock copy that is not."""
    stock = fastreg.revert(nn.Sequential(*layers).double())
    return fastreg.convert(torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(stock))), stock


def own(tensor, sizes):
    return tensor.split(sizes)[dist.get_rank()]


def summed(tensors):
    totals = [tensor.detach().clone() for tensor in tensors]
    for total in totals:
        dist.all_reduce(total)
    return totals


def check(model, stock, x, sizes, backends=("numba", "numba"), call=None):
    """One step. Returns how many collectives forward and backward made, and the chains that ran as one kernel."""
    model.zero_grad(), stock.zero_grad()
    expected, share = stock(x), own(x, sizes).detach().requires_grad_(x.requires_grad)
    expected.backward(ramp(expected))
    memo.forget()  # a bound call would bypass the mock
    with (
        fastreg.backend(backends[dist.get_rank()]),
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
        mock.patch.object(Launcher, "run", autospec=True, side_effect=Launcher.run) as launch,
    ):
        y = (call or model)(share)
        forward, launches = gather.call_count + reduce.call_count, launch.call_count
        y.backward(own(ramp(expected), sizes))
    assert_close(y, own(expected, sizes))
    if x.requires_grad:
        assert_close(share.grad, own(x.grad, sizes))
    assert_close(summed(p.grad for p in model.parameters()), [p.grad for p in stock.parameters()])
    assert_close(model.state_dict(), stock.state_dict())
    return forward, gather.call_count + reduce.call_count - forward, launches


@scenario
def even_uneven_and_empty_batches():
    for backends, sizes, after in itertools.product(BACKENDS, [(2, 2), (1, 3), (4, 0), (0, 4)], [[], [nn.ReLU()]]):
        on_kernel = backends[dist.get_rank()] != "torch" and sizes[dist.get_rank()] > 0
        assert check(*pair(norm(), *after), maps(shape=(4, 3, 4, 4)), sizes, backends) == (1, 1, on_kernel)


@scenario
def a_fused_pool():
    for backends in BACKENDS:
        layers = (nn.ReLU(), norm(), nn.MaxPool2d(2))
        check(*pair(*layers), maps(shape=(3, 3, 4, 4)), (1, 2), backends)


@scenario
def distant_means_and_the_cumulative_average():
    for backends in BACKENDS:
        models = pair(norm(momentum=None))
        for offset in (1e4, -1e4):
            x = maps().detach() + torch.tensor([offset, offset + 100]).view(2, 1, 1, 1)
            check(*models, x.requires_grad_(), (1, 1), backends)


@scenario
def an_input_without_a_gradient():
    for backends in BACKENDS:
        assert check(*pair(norm(), nn.ReLU()), maps().detach(), (1, 1), backends)[:2] == (1, 0)


@scenario
def no_values_or_one():
    check(*pair(norm()), maps(shape=(0, 3, 4, 4)), (0, 0))
    for backends in BACKENDS[2:4]:
        check(*pair(norm()), maps(shape=(2, 3, 1, 1)), (1, 1), backends)
        with fastreg.backend(backends[0]), pytest.raises(ValueError, match="more than 1 value per channel"):
            pair(norm())[0](own(maps(shape=(1, 3, 1, 1)), (1, 0)))


@scenario
def bad_input_is_refused_before_any_collective():
    model, _ = pair(norm())
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="should contain 1 elements not 3"):
            model(maps(shape=(2, 1, 4, 4)))
    assert model[0].num_batches_tracked == 0


@scenario
def eval_and_a_group_of_one_do_not_communicate():
    groups = [dist.new_group([rank]) for rank in range(2)]
    alone, stock = pair(norm())
    alone[0].process_group = groups[dist.get_rank()]
    if dist.get_rank() == 0:
        x = maps()
        assert_close(alone(x), stock(x))
        assert_close(pair(norm())[0].eval()(x), norm().double().eval()(x))


@scenario
def a_gradient_penalty():
    def gradients(model, x, grad):
        (first,) = torch.autograd.grad(model(x), x, grad, create_graph=True)
        return torch.autograd.grad(first.pow(3).sum(), (x, model[0].weight))

    for backends, sizes in itertools.product(BACKENDS, [(1, 2), (3, 0)]):
        (model, stock), x = pair(norm(), nn.ReLU()), maps(shape=(3, 3, 4, 4))
        grad_x, grad_weight = gradients(stock, x, ramp(x))
        with fastreg.backend(backends[dist.get_rank()]):
            ours = gradients(model, own(x, sizes).detach().requires_grad_(), own(ramp(x), sizes))
        assert_close([ours[0], *summed(ours[1:])], [own(grad_x, sizes), grad_weight])


@scenario
def masks():
    """Of five positions a sample: unequal shares, a rank with none, and a rank that has no mask."""

    def results(layer, x, grad, *mask):
        y = layer(x := x.detach().requires_grad_(), *mask)
        (first,) = torch.autograd.grad(y, x, grad, create_graph=True)
        plain = torch.autograd.grad(y, (x, layer.weight, layer.bias), grad, retain_graph=True)
        return y, plain[0], *torch.autograd.grad(first.pow(3).sum(), x), *plain[1:]

    for backends, lengths in itertools.product(BACKENDS, [(2, 3, 4), (0, 4, 2), (5, 0, 3)]):
        (model, stock), mask = pair(norm()), torch.arange(5) < torch.tensor(lengths)[:, None, None]
        x = maps(shape=(3, 3, 1, 5)).detach().masked_fill(~mask[:, None], torch.nan)
        expected = results(fastreg.convert(stock)[0], x, ramp(x), mask)
        share = own(mask, (1, 2))
        with fastreg.backend(backends[dist.get_rank()]):
            found = results(model[0], own(x, (1, 2)), own(ramp(x), (1, 2)), None if share.all() else share)
        assert_close([*found[:3], *summed(found[3:])], [*(own(t, (1, 2)) for t in expected[:3]), *expected[3:]])
        assert_close(model.state_dict(), stock.state_dict())
    for backends, count in itertools.product(BACKENDS, (0, 1)):
        layer, mask = pair(norm())[0][0], torch.tensor([[[bool(count * dist.get_rank())]]])
        with fastreg.backend(backends[dist.get_rank()]):
            assert_close(layer(maps(shape=(1, 3, 1, 1)), mask).flatten(), layer.bias * mask.item())
        assert layer.running_var.isfinite().all() and layer.num_batches_tracked == 1


@scenario
def compiled():
    for backend, layers in [("aot_eager", [norm()]), ("fastreg", [norm(), nn.ReLU()])]:
        model, stock = pair(*layers)
        assert check(model, stock, maps(), (1, 1), call=torch.compile(model, backend=backend)) == (1, 1, 1)


def train(wrap, synchronised):
    """Three steps on two ranks. Without synchronisation, one process takes the two halves in turn."""
    layers = [nn.Conv2d(3, 3, 1), norm(), nn.ReLU(), nn.Conv2d(3, 3, 1), norm()]
    _, stock = pair(*layers)
    model = copy.deepcopy(stock)  # DistributedDataParallel refuses torch's SyncBatchNorm on a CPU
    model = wrap(fastreg.convert(nn.SyncBatchNorm.convert_sync_batchnorm(model) if synchronised else model))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, stock)]
    for _ in range(3):
        x = maps(shape=(4, 3, 4, 4)).detach()
        with fastreg.backend("numba"):
            y = model(own(x, 2))
            (y - own(x, 2)).square().mean().backward()
        expected = stock(x) if synchronised else torch.cat([stock(half) for half in x.split(2)])
        (expected - x).square().mean().backward()
        assert_close(y, own(expected, 2))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@scenario
def ddp():
    train(DistributedDataParallel, synchronised=False)
    train(DistributedDataParallel, synchronised=True)
    with pytest.raises(ValueError, match="only work with GPU"):
        DistributedDataParallel(torch.nn.SyncBatchNorm(3))


@scenario
def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    mesh = init_device_mesh("cpu", (2,))

    def shard(model):
        fully_shard(model[4], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def flatten(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    for wrap, synchronised in itertools.product((shard, flatten), (False, True)):
        train(wrap, synchronised)


if __name__ == "__main__":
    import fastreg.fusion.compile

    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(f"{sys.argv[2]}/store", 2), rank=int(sys.argv[1]), world_size=2
    )
    for name, function in SCENARIOS.items():
        torch.manual_seed(0)
        function()
        print(f"passed {name}\n", flush=True)
    dist.destroy_process_group()
