"""An op is declared once, as a subclass of `Op`. Its autograd Function, its registered ops, its checks and its
bound calls all follow from that.

Eagerly a kernel runs in the Function, or bare if no gradient is needed. Under a dispatch mode it runs in the registered
op, which saves the same tensors. Dynamo records the whole call as one composite op, and compilers trace through that
under their own dispatch modes.
"""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch.compiler import is_dynamo_compiling

from fastreg import torch_internals as internals
from fastreg.ops import autograd, library, memo, recomputation, route
from fastreg.ops.call import SEED, Call, arguments, flat, from_arguments, grouped
from fastreg.ops.draws import draw_seed, plain_seed, seed_from
from fastreg.ops.launcher import Launcher, check_memory, empty, mismatch
from fastreg.ops.layout import dense_strides
from fastreg.ops.memo import BoundCall
from fastreg.ops.route import Route

Launch = Callable[[Any, Any], Any]  # takes an op's Inputs and Outputs


class Op:
    """Subclass it, and make one instance. Tensors travel in NamedTuples, where an absent one is None.

    A method's `t` is the Inputs. Only `reference`, `backward` and a launch may read their values.
    """

    name: str
    Settings: Any  # a NamedTuple of strings, flags, numbers and other such tuples
    Inputs: Any  # the first gives the device. The last may be a list, or a `seed` that is drawn if it is None
    Outputs: Any
    results = 1  # how many of the first outputs the caller gets, as a tensor or a tuple. The rest are for backward
    # The first input's dtypes that have a kernel, and so get its random numbers.
    dtypes: Sequence[torch.dtype] = route.FLOATS
    mutable: Sequence[str] = ()  # the inputs that a call may update
    overwrites = False  # whether the first output may take the first input's memory
    # Under Inductor, the kernel takes the layout of the first of these that is not None.
    layout_inputs: Sequence[str] = ()
    uploads = False  # whether a launch keeps a table on the device

    def strides(self, settings: Any, x: Tensor) -> tuple[int, ...]:
        """The strides in which the kernel reads the first input. They become the Call's strides."""
        return dense_strides(x)

    def obstacle(self, call: Call, t: Any) -> str | None:
        """Why the kernel cannot take these settings or sizes, beyond what `expects` says."""
        return None

    def expects(self, call: Call, t: Any) -> Any:
        """A Spec or None for each input. A tensor with other strides is copied; any other mismatch is refused."""
        raise NotImplementedError

    def outputs(self, call: Call, t: Any) -> Any:
        """A Spec or None for each output."""
        raise NotImplementedError

    def updates(self, call: Call) -> Sequence[str]:
        return self.mutable

    def prepare(self, call: Call, like: Any, out: Any) -> Launch:
        """Prepares the kernel's launch for Inputs and Outputs like these meta tensors."""
        raise NotImplementedError

    def preferred(self, call: Call, t: Any) -> Route | None:
        """The route to take if the backend is "auto" and torch is faster for this call. The rules are in `route`."""
        return None

    def reference(self, call: Call, t: Any) -> Any:
        """The result in torch's ops. Its random numbers are those of `call.backend`, for `self.seed(t)`."""
        raise NotImplementedError(f"fastreg::{self.name} takes plain tensors only")

    def prepare_reference(self, call: Call, t: Any) -> Callable[[Any], Any]:
        """`reference` as a function of the inputs, which may be a plain tuple."""
        return lambda t: self.reference(call, self.Inputs(*t))

    def draws(self, settings: Any) -> bool:
        """Whether an op whose last input is `seed` uses it with these settings."""
        return True

    def saves(self, call: Call) -> Sequence[str]:
        """The inputs and outputs that `backward` gets by name. A list comes last."""
        return ()

    # A method (call, *the results' gradients, **saved) that returns the gradients of the first inputs. If it is None, a
    # call that needs gradients runs `reference`, which autograd differentiates.
    backward: Any = None

    def breaks_graph(self, settings: Any) -> bool:
        """Whether the call has to run outside a compiled graph."""
        return False

    # Subclasses declare what is above. The rest is derived from it.

    def __init__(self) -> None:
        self.listed = list[Tensor] in typing.get_type_hints(self.Inputs).values()
        self._apply = autograd.function(self)
        self.registered = library.register(self)
        self.composite = library.register_whole(self, False)
        self.composite_in_place: Any = library.register_whole(self, True) if self.overwrites else None
        self.bind_in_place = functools.partial(self.bind, inplace=True)

    def __call__(self, settings: Any, t: Any, inplace: bool = False, generator: Generator | None = None) -> Any:
        call = Call(settings, route.requested)
        if generator is not None:
            return run_from(generator, self, call, t, inplace)
        return self.bound_call(call, t, inplace).run(t)

    def run(self, call: Call, t: Any, inplace: bool = False) -> Any:
        return self.bound_call(call, t, inplace).run(t)

    def bound_call(self, call: Call, t: Any, inplace: bool = False) -> BoundCall:
        """Finds or makes the bound call. Outside Dynamo this is `memo.find`, which common layers call directly."""
        if not is_dynamo_compiling():
            return memo.find(self.bind_in_place if inplace else self.bind, call, t)
        if internals.exporting():
            return self._in_torch(Call(call.settings, "torch"), self.Inputs(*t), "the model is being exported", inplace)
        # A compiled graph would hand a subclass to the registered op, which torch then refuses to dispatch.
        if self.breaks_graph(call.settings) or any(x is not None and route.is_thin_subclass(x) for x in flat(t)):
            return BoundCall(call.backend, None, lambda t: _run_outside_graph(self, call, t, inplace))
        return self._as_one_op(call, inplace)

    def seed(self, t: Any) -> Tensor:
        return draw_seed(t[0].device) if t.seed is None else t.seed

    def named(self, tensors: Sequence[Any]) -> Any:
        """Undoes `flat`."""
        return self.Inputs(*grouped(tensors, len(self.Inputs._fields)) if self.listed else tensors)

    def parse(self, args: Sequence[Any]) -> tuple[Call, Any]:
        """Rebuilds the Call and the Inputs from the flat arguments of a registered or composite op."""
        count = len(self.Inputs._fields)
        return from_arguments(self.Settings, iter(args[count:])), self.Inputs(*args[:count])

    def bind(self, call: Call, t: Any, inplace: bool = False) -> BoundCall:
        """Route the call, check its tensors and prepare what runs it."""
        t = self.Inputs(*t)
        tensors = [tensor for tensor in flat(t) if tensor is not None]
        if strays := [type(tensor).__name__ for tensor in tensors if not isinstance(tensor, Tensor)]:
            raise TypeError(f"expected a tensor, but got {strays[0]}")
        x, asked, routed = tensors[0], call.backend, call.shape is not None
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        backend, reason = Route(asked) if routed else route.for_tensors(asked, tensors, self.dtypes)
        if reason:
            call = Call(call.settings, backend)
        # The composite op unwraps subclasses, so they run like the plain tensors that a checkpoint may recompute with.
        elif any(map(route.is_thin_subclass, tensors)):
            return self._as_one_op(call, inplace)._replace(backend=backend)
        else:
            shape, strides = call[2:4] if routed else (tuple(x.shape), self.strides(call.settings, x))
            wanted = call.wanted if self.backward is None else autograd.wanted(t) if tracked else ()
            call = Call(call.settings, backend, shape, strides, wanted)
            if not (reason := route.unreadable(tensors) or route.dual(tensors)):
                check_memory(t)
            if (refusal := mismatch(self, call, t, seeded=routed)) and routed:
                raise RuntimeError(f"a tensor has changed since the forward pass: {refusal}")
            reason = reason or refusal or ("a gradient is needed" if tracked and self.backward is None else None)
            if asked == "auto" and (preferred := self.preferred(call, t)):
                call, reason = call._replace(backend=preferred.backend), reason or preferred.reason
        if not reason:
            return BoundCall(backend, None, self._on_kernel(call, t, tracked, inplace))
        if asked in route.KERNEL_BACKENDS and not routed and (x.is_nested or route.certainly(x.numel() != 0)):
            return BoundCall("torch", reason, functools.partial(self._refuse, asked, reason, call.settings))
        return self._in_torch(call, t, reason, inplace)

    def _as_one_op(self, call: Call, inplace: bool) -> BoundCall:
        composite = self.composite_in_place if inplace else self.composite
        return BoundCall(call.backend, None, lambda t: composite(*t, *arguments(call), library.BUILD))

    def _in_torch(self, call: Call, t: Any, reason: str, inplace: bool) -> BoundCall:
        reference, draws = self.prepare_reference(call, t), self._draws_anew(call, t)

        def run(t: Any) -> Any:
            if draws and not is_dynamo_compiling() and internals.may_be_checkpointed():
                recomputation.check_draw(call.backend, t[0].device)
            return t[0].copy_(reference(t)) if inplace else reference(t)

        return BoundCall(call.backend, reason, run if draws or inplace else reference)

    def _draws_anew(self, call: Call, t: Any) -> bool:
        return t._fields[-1] == "seed" and t.seed is None and self.draws(call.settings)

    def _refuse(self, asked: str, reason: str, settings: Any, t: Any) -> None:
        """For a forced backend without a kernel: raises torch's error if the input is bad, or else BackendError. The
        inputs and the CPU's generator are left unchanged.
        """
        t = self.Inputs(*t)
        if not self.breaks_graph(settings):
            copies = {name: internals.tree_map_only(Tensor, Tensor.clone, getattr(t, name)) for name in self.mutable}
            with torch.random.fork_rng([]):
                self.reference(Call(settings, "torch"), t._replace(**copies))
        raise route.BackendError(f"the {asked} backend cannot run this call: {reason}")

    def _on_kernel(self, call: Call, t: Any, tracked: bool, inplace: bool) -> Callable[[Any], Any]:
        device, draws = flat(t)[0].device, self._draws_anew(call, t) and self.expects(call, t)[-1] is not None
        if internals.modes_are_active():

            def run_registered(t: Any) -> Any:
                y = library.run(self, call, self.Inputs(*t[:-1], draw_seed(device) if draws else t[-1]))
                return t[0].copy_(y) if inplace else y

            return run_registered

        launcher = Launcher(self, call, t._replace(seed=empty(SEED, device)) if draws else t)
        if not (tracked or draws or inplace) and self.results == len(self.Outputs._fields) > 1:
            return launcher.run  # nothing to draw, track or select, as in most backward passes
        launch, saving, apply, results = launcher.run, autograd.Saving(self, call), self._apply, self.results
        may_overwrite = inplace and not launcher.copies_first

        @internals.uncompiled
        def run(t: Any) -> Any:
            if draws:
                if internals.may_be_checkpointed():
                    recomputation.check_draw(call.backend, device)
                t = *t[:-1], plain_seed(device)
            overwrite = may_overwrite and _is_writable(t[0], tracked)
            if tracked:
                y = apply(*flat(t) if self.listed else t[: saving.tracked_count], (launch, saving, t, overwrite))
            else:
                outputs = launch(t, overwrite)
                y = outputs[0] if results == 1 else outputs[:results] or None
                if overwrite:
                    torch.autograd.graph.increment_version(t[0])
            return t[0].copy_(y) if inplace and not overwrite else y

        return run


def _is_writable(x: Tensor, tracked: bool) -> bool:
    """Whether a kernel may overwrite x. If not, the result goes through `copy_`, which raises torch's own errors."""
    if tracked and (x.is_leaf or internals.is_view(x)):
        return False
    return not x.is_inference() or torch.is_inference_mode_enabled()


@internals.outside_graph
def run_from(generator: Generator, op: Op, call: Call, t: Any, inplace: bool = False) -> Any:
    """Runs an op on numbers from `generator`. It gives a kernel its seed; without one, it draws every number."""
    if not isinstance(generator, Generator):
        raise TypeError(f"generator has to be a torch.Generator, but got {type(generator).__name__}")
    if isinstance(t[0], Tensor) and generator.device.type != t[0].device.type:
        raise RuntimeError(f"the generator is on {generator.device}, but the input is on {t[0].device}")
    if torch.is_grad_enabled() and internals.in_backward():
        raise RuntimeError("a checkpoint does not rewind a generator, so it would recompute with other random numbers")
    bound, x = op.bound_call(call, t, inplace), t[0]
    if bound.backend != "torch":
        return op.run(call, t._replace(seed=seed_from(generator, x.device)), inplace)
    if call.backend in route.KERNEL_BACKENDS:
        return bound.run(t)  # raises, as the forced backend cannot run this call
    if x.dtype not in op.dtypes or x.is_nested or x.layout != torch.strided:
        raise TypeError(f"generator= cannot be used here: {bound.reason}")
    own = Call(call.settings, "generator", tuple(x.shape), op.strides(call.settings, x))
    y = op.reference(own, t._replace(seed=generator))
    return x.copy_(y) if inplace else y


_run_outside_graph = internals.outside_graph(Op.run)
