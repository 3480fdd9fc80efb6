"""From a kernel's body to machine code.

Numba lowers the body, and LLVM then optimises it once. `numba.cfunc` would optimise it three times and emit it twice.
"""

import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import binding, ir
from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from fastreg_kernels.cpu.record import Layout, slot_format
from fastreg_kernels.cpu.staging import RecordType

ENTRY = "fastreg_kernel"  # a C function of (begin, end, arguments)

_PATIENCE = 1.0  # seconds of compiling before the notice, summed over all kernels, as a first step has many quick ones
_NOTICE = "fastreg: compiling CPU kernels, which are kept on disk for later runs"
_announced = threading.Event()
_spent = 0.0


def _announce() -> None:
    _announced.set()
    print(_NOTICE, file=sys.stderr, flush=True)


@contextmanager
def _announced_if_slow() -> Iterator[None]:
    """Prints a notice once if compiling is slow and stderr is a terminal, where it could be taken for a hang."""
    global _spent
    timer, start = threading.Timer(max(_PATIENCE - _spent, 0), _announce), time.monotonic()
    if not _announced.is_set() and getattr(sys.stderr, "isatty", bool)():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _spent += time.monotonic() - start


@contextmanager
def _collection_paused() -> Iterator[None]:
    """Pauses the garbage collector. Numba makes so many objects that it would keep scanning all of torch's as well."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class _Unoptimised(JITCodeLibrary):
    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def linked(self) -> binding.ModuleRef:
        for library in dict.fromkeys(self._linking_libraries):
            self._final_module.link_in(library._get_module_for_linking(), preserve=True)
        return self._final_module


def _lowered(body: Callable[..., None], layout: Layout) -> binding.ModuleRef:
    context, flags = cpu_target.target_context, compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.error_model = False, "numpy"
    kinds, library = (types.int64, types.int64, RecordType(layout)), _Unoptimised(context.codegen(), ENTRY)
    found = compiler.compile_extra(cpu_target.typing_context, context, body, kinds, types.void, flags, {}, library)

    module = context.create_module(ENTRY)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [*map(context.get_value_type, kinds)]), ENTRY)
    # This lets LLVM hoist loads of the arguments out of branches.
    entry.args[2].attributes.dereferenceable = 8 * len(slot_format(layout))
    builder = ir.IRBuilder(entry.append_basic_block())
    callee = context.declare_function(module, found.fndesc)
    status, _ = context.call_conv.call_function(builder, callee, types.void, kinds, entry.args)
    with builder.if_then(status.is_error):  # LLVM removes this unless the body can raise
        builder.call(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "numba_raise"), [])
    builder.ret_void()
    library.add_ir_module(module)
    return library.linked()


def compile_body(body: Callable[..., None], layout: Layout) -> bytes:
    """The machine code, as an object file."""
    with global_compiler_lock, _announced_if_slow(), _collection_paused():
        module, machine = _lowered(body, layout), cpu_target.target_context.codegen()._tm
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != ENTRY:
                value.linkage = "internal"
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.loop_unrolling = False  # kernels do both themselves
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        # The code is loaded without Numba's runtime, where a missing symbol would abort the process.
        if needed := [found.name for found in module.functions if found.name.startswith(("numba", "Py", "NRT"))]:
            raise TypeError(f"{body.__qualname__} can raise or allocate: it needs {', '.join(needed)}")
        return machine.emit_object(module)
