"""An op's two `torch.library` forms: the kernel alone, and the whole call with its routing and its draw."""

import typing
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastreg_kernels
from fastreg import torch_internals as internals
from fastreg.ops import autograd, inductor, route
from fastreg.ops.call import Call, arguments, flat, parameters
from fastreg.ops.launcher import Launcher, empty
from fastreg.ops.memo import BoundCall, find

# Compilers' disk caches identify a composite op only by its name and arguments. So every call passes a checksum of the
# sources that its trace depends on: the ops, and the modules that state what the kernels take.
_TRACED = sorted([*Path(__file__).parent.rglob("*.py"), *Path(fastreg_kernels.__file__).parent.glob("*.py")])
BUILD = f"{zlib.crc32(b''.join(path.read_bytes() for path in _TRACED)):x}"

_LIBRARY = torch.library.Library("fastreg", "FRAGMENT")
_TENSOR_TYPES = {Tensor: "Tensor{}", Tensor | None: "Tensor{}?", list[Tensor]: "Tensor{}[]"}


def _parameters(op: Any, written: Any) -> str:
    hints = typing.get_type_hints(op.Inputs).items()
    tensors = [f"{_TENSOR_TYPES[hint].format(f'({name}!)' * (name in written))} {name}" for name, hint in hints]
    return ", ".join([*tensors, *parameters(op.Settings)])


def _returns(count: int, kind: str) -> str:
    return kind if count == 1 else f"({', '.join([kind] * count)})"


def opaque(name: str, schema: str, body: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    """Defines an op that compilers call without tracing it. `torch.library.custom_op` would double its overhead."""
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _LIBRARY.impl(name, internals.uncompiled(body), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastreg::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.fastreg, name).default


def composite(name: str, parameters: str, returns: str, body: Callable[..., Any]) -> Any:
    """Defines an op that Dynamo records as one node, but whose `body` runs whenever that graph is run or traced."""
    _LIBRARY.define(f"{name}({parameters}, str build) -> {returns}")
    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        _LIBRARY.impl(name, internals.uncompiled(lambda *args: body(*args[:-1])), key)
    return getattr(torch.ops.fastreg, name).default


def _number(symbol: torch.SymFloat) -> float:
    """The value of a symbolic float. Tracing through the op makes it a constant, which needs a guard. Dynamo only asks
    for the output's shape, and so adds no guard.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return internals.symbol_value(symbol) if get_proxy_mode() is None else float(symbol)


def register_whole(op: Any, inplace: bool) -> Any:
    first = op.Inputs._fields[0]
    returns = f"Tensor({first}!)" if inplace else _returns(op.results, "Tensor" if op.results == 1 else "Tensor?")
    # Torch guards on the value of a `float` argument, so each new rate would recompile. `Scalar` avoids that.
    schema = _parameters(op, [*op.mutable, *[first] * inplace]).replace(" float ", " Scalar ")

    def body(*args: Any) -> Any:
        call, t = op.parse([_number(value) if type(value) is torch.SymFloat else value for value in args])
        plain = [x.as_subclass(Tensor) if x is not None and route.is_thin_subclass(x) else x for x in flat(t)]
        result = op.run(call, op.named(plain), inplace)
        return t[0] if inplace else result

    return composite(f"call_{op.name}{'_' * inplace}", schema, returns, body)


def register(op: Any) -> Any:
    """Registers the kernel alone as a `torch.library` op.

    Autograd needs a pure op, so it updates copies of the mutable inputs and returns them after its outputs. Only an op
    without outputs works in place. A registered op cannot return None, so an empty tensor stands for that.
    """
    copied, written = (op.mutable, ()) if op.Outputs._fields else ((), op.mutable)

    def packed(call: Call, t: Any, outputs: Any) -> Any:
        updated = [getattr(t, name) if name in op.updates(call) else None for name in copied]
        found = tuple(flat(t)[0].new_empty(0) if value is None else value for value in (*outputs, *updated))
        return found[0] if len(found) == 1 else found or None

    def with_copies(call: Call, t: Any) -> Any:
        updated = [name for name in copied if name in op.updates(call) and getattr(t, name) is not None]
        return t._replace(**{name: getattr(t, name).clone() for name in updated}) if updated else t

    def bind(call: Call, t: Any) -> BoundCall:
        return BoundCall(call.backend, None, Launcher(op, inductor.followed(op, call, t), t).run)

    def body(*args: Any) -> Any:
        call, t = op.parse(args)
        launch = find(bind, call, t).run
        t = with_copies(call, t)
        return packed(call, t, launch(t))

    def fake(*args: Any) -> Any:
        call, t = op.parse(args)
        call = inductor.followed(op, call, t)
        inductor.enrol(op)
        outputs = [None if spec is None else empty(spec, flat(t)[0].device) for spec in op.outputs(call, t)]
        return packed(call, with_copies(call, t), outputs)

    def keep(ctx: Any, inputs: tuple, output: Any) -> None:
        call, t = op.parse(inputs)
        found = output if isinstance(output, tuple) else (output,)
        outputs = [None if spec is None else value for spec, value in zip(op.outputs(call, t), found, strict=False)]
        ctx.present = [value is not None for value in outputs[: op.results]]
        ctx.mark_non_differentiable(*found[op.results :])
        saving = autograd.Saving(op, call._replace(wanted=autograd.wanted(t)))
        # The kernel has already run: this only saves the tensors for backward.
        autograd.forward(ctx, (lambda *_: outputs, saving, t, False))

    def differentiate(ctx: Any, *grads: Tensor) -> tuple:
        grads = [grad if present else None for grad, present in zip(grads, ctx.present, strict=False)]  # type: ignore[assignment]
        found = autograd.gradients(ctx, *grads)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    # The memory pool of Inductor's CUDA graphs does not allow a cached table that outlives the call.
    tags = (torch.Tag.cudagraph_unsafe,) if op.uploads else ()
    schema = f"({_parameters(op, written)}) -> {_returns(len(op.Outputs._fields) + len(copied), 'Tensor')}"
    registered = opaque(op.name, schema, body, fake, *tags)
    if op.backward:
        torch.library.register_autograd(registered, differentiate, setup_context=keep, lib=_LIBRARY)
    return registered


def run(op: Any, call: Call, t: Any) -> Any:
    """Runs a routed call through the registered op, and writes the updated inputs back."""
    if op.backward:  # a traced graph may be run with gradients later
        call = call._replace(wanted=op.Inputs._fields)
    found, specs = op.registered(*t, *arguments(call)), op.outputs(call, t)
    if not specs:
        return None
    found = found if isinstance(found, tuple) else (found,)
    for name, value in zip(op.mutable, found[len(specs) :], strict=True):
        if name in op.updates(call) and getattr(t, name) is not None:
            with torch.no_grad():
                getattr(t, name).copy_(value)
    results = [None if spec is None else value for spec, value in zip(specs[: op.results], found, strict=False)]
    return results[0] if op.results == 1 else tuple(results)
