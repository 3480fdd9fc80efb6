"""Ways to run a training step. None of them may change its result."""

import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import partial

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastreg.fusion.compile  # noqa: F401  # registers the backend's name in a checkout that is not installed
from tests.search.programs import LAYOUTS


class Tagged(torch.Tensor):
    pass


class PassiveDispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class PassiveFunctionMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextmanager
def hooked(position, model):
    layers = [layer for layer in model.modules() if not any(layer.children())]
    with layers[position % len(layers)].register_forward_hook(lambda *_: None):
        yield


CONTEXTS = {
    "flop counter": lambda _: FlopCounterMode(display=False),
    "dispatch mode": lambda _: PassiveDispatchMode(),
    "function mode": lambda _: PassiveFunctionMode(),
    "dual level": lambda _: forward_ad.dual_level(),
    "dual input": lambda _: forward_ad.dual_level(),
    "saved-tensor hooks": lambda _: torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x),
    "hook on the first layer": partial(hooked, 0),
    "hook on the second layer": partial(hooked, 1),
    "hook on the last layer": partial(hooked, -1),
}
COMPILERS = ("eager", "aot_eager", "fastreg", "inductor")
BACKWARDS = ("inside", "compiled autograd", "create_graph", "func.grad", "func.vjp", "none")


@dataclass(frozen=True)
class Way:
    """The default is plain eager. Its repr builds it again."""

    compiler: str | None = None
    dynamic: bool | None = None  # None is torch's default: static until a size changes
    backward: str = "outside"  # of what is compiled
    checkpoint: str | None = None
    compile_checkpoint: bool = False  # or else the checkpoint holds the compiled model
    context: str | None = None
    around: str = "both"  # or "forward" or "backward"
    subclass: bool = False

    def features(self):
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    def __repr__(self):
        return f"Way({', '.join(f'{name}={value!r}' for name, value in self.features().items())})"


def draw_way(rng, compilers=COMPILERS, compiled=0.35):
    options = {}
    if compilers and rng.random() < compiled:
        options |= {"compiler": rng.choice(compilers), "dynamic": rng.choice([None, False, True])}
    if rng.random() < 0.5:
        options["backward"] = rng.choice(BACKWARDS[0 if options else 1 if compilers else 2 :])
    if rng.random() < 0.45 and not options.get("backward", "").startswith("func"):
        options["checkpoint"] = rng.choice(["reentrant", "non-reentrant"])
        options["compile_checkpoint"] = "compiler" in options and rng.random() < 0.5
    if rng.random() < (0.25 if "compiler" in options else 0.7):
        options |= {"context": rng.choice([*CONTEXTS]), "around": rng.choice(["forward", "backward", "both"])}
    return Way(**options, subclass=rng.random() < 0.12)


def run(way, program, model, batches, cotangents):
    """One step, and all that it shows: outputs, gradients and running statistics, by name."""
    leaves = [x.detach().requires_grad_(program.needs_grad) for x in batches]
    parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    learnt = {f"input {i}": x for i, x in enumerate(leaves) if x.requires_grad} | parameters
    transformed = way.backward.startswith("func") and bool(learnt)

    def within(direction):
        return CONTEXTS[way.context](model) if way.context and way.around == direction else nullcontext()

    def compiled(function, wanted):
        return torch.compile(function, backend=way.compiler, dynamic=way.dynamic) if wanted else function

    whole_step = way.compiler and (way.backward == "inside" or transformed)
    block = compiled(lambda x: model(x), way.compiler and not (whole_step or way.compile_checkpoint))

    def checkpointed(x):
        return checkpoint(block, x, use_reentrant=way.checkpoint == "reentrant") if way.checkpoint else block(x)

    def forward(call, inputs):
        outputs, dual = [], way.context == "dual input" and way.around != "backward" and program.dtype != "uint8"
        with within("forward"):
            for x in inputs:
                x = LAYOUTS[program.layout](x)
                x = x.as_subclass(Tagged) if way.subclass else x
                y = call(forward_ad.make_dual(x, torch.ones_like(x)) if dual else x)
                outputs.append(forward_ad.unpack_dual(y).primal if dual else y)
        return outputs, sum((y * cotangent).sum() for y, cotangent in zip(outputs, cotangents, strict=True))

    def autograd_step():
        outputs, loss = forward(compiled(checkpointed, way.compile_checkpoint and not whole_step), leaves)
        between = {name: buffer.clone() for name, buffer in buffers.items()}
        if loss.requires_grad:
            with within("backward"):
                if way.backward == "compiled autograd":
                    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=way.compiler or "eager")):
                        loss.backward()
                else:
                    loss.backward(create_graph=way.backward == "create_graph")
        return outputs, between, buffers, {name: tensor.grad for name, tensor in learnt.items()}

    def pure(values):
        state = {name: buffer.clone() for name, buffer in buffers.items()}  # a transform may write only its own tensors
        weights = {name: values[name] for name in parameters}
        inputs = [values.get(f"input {i}", x) for i, x in enumerate(leaves)]
        outputs, loss = forward(partial(torch.func.functional_call, model, (weights, state)), inputs)
        return loss, (outputs, state)

    def transformed_step():
        values = {name: tensor.detach() for name, tensor in learnt.items()}
        if way.backward == "func.grad":
            grads, (outputs, state) = torch.func.grad(pure, has_aux=True)(values)
        else:
            loss, pull, (outputs, state) = torch.func.vjp(pure, values, has_aux=True)
            with within("backward"):
                (grads,) = pull(torch.ones_like(loss))
        return outputs, state, state, grads

    if way.compiler or way.backward == "compiled autograd":
        torch.compiler.reset()
    step = compiled(transformed_step if transformed else autograd_step, whole_step)
    torch.manual_seed(program.seed)
    with warnings.catch_warnings(action="ignore"), torch.set_grad_enabled(way.backward != "none"), within("both"):
        outputs, between, after, grads = step()
    found = {f"output {i}": y for i, y in enumerate(outputs)}
    found |= {f"{name} after forward": buffer for name, buffer in between.items()}
    found |= {f"{name} at the end": buffer for name, buffer in after.items()}
    if way.backward != "none":
        for name, grad in grads.items():
            found[f"gradient of {name}"] = torch.zeros_like(learnt[name]) if grad is None else grad
    return {name: tensor.detach().as_subclass(torch.Tensor).double() for name, tensor in found.items()}
