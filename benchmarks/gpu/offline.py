"""Compiles the launches behind fastreg's public API for a GPU that is not there, and reads their machine code.

Triton specialises and compiles as usual, against a driver that launches nothing. This leans on Triton's internals, and
needs a process without TRITON_INTERPRET.
"""

import collections
import functools
import math
import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

import fastreg
from benchmarks.gpu import cases
from fastreg.ops import memo
from fastreg_kernels.gpu import launch, support
from fastreg_kernels.gpu.chain.plan import Tile, make_plan

# With the multiprocessor counts of an A100, an RTX 3090, an RTX 4090, an H100, a B200, an RTX 5090 and an MI300X.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 108),
    "sm_86": (GPUTarget("cuda", 86, 32), 82),
    "sm_89": (GPUTarget("cuda", 89, 32), 128),
    "sm_90": (GPUTarget("cuda", 90, 32), 132),
    "sm_100": (GPUTarget("cuda", 100, 32), 148),
    "sm_120": (GPUTarget("cuda", 120, 32), 170),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304),
}
LAUNCHER_ARGUMENTS = 9  # those before the kernel's own
handed = collections.deque(maxlen=8)  # what the last launches gave to the driver


class Launch(NamedTuple):
    compiled: CompiledKernel
    programs: int
    arguments: tuple  # as Triton's launcher gets them
    tensors: tuple
    constants: dict[str, Any]


def _stand_in(name):
    target, multiprocessors = TARGETS[name]
    return SimpleNamespace(
        get_current_device=lambda: name,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
        launcher_cls=lambda source, metadata: lambda *arguments: handed.append(arguments),
        utils=SimpleNamespace(
            load_binary=lambda name, binary, *rest: (None, hash(binary), 0, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": 2**16, "multiprocessor_count": multiprocessors},
        ),
    )


@contextmanager
def standing_in(target):
    """Force the Triton backend, on a driver that launches nothing."""
    _forget()
    try:
        with (
            mock.patch.object(driver, "_active", _stand_in(target)),
            mock.patch.object(support, "takes_host_tensors", lambda: True),
            fastreg.backend("triton"),
        ):
            yield
    finally:
        _forget()


@contextmanager
def capture(target):
    """Stand in for a GPU, and yield a list that fills with its launches. Outputs are left unwritten."""
    launches, caches, call = [], {}, launch.Prepared.__call__

    def note(prepared, *tensors):
        with mock.patch.object(prepared.kernel, "compiled", caches.setdefault(prepared.kernel, {})):  # of this target
            compiled = call(prepared, *tensors)
        arguments = handed[-1][LAUNCHER_ARGUMENTS:]
        launches.append(Launch(compiled, math.prod(prepared.grid), arguments, tensors, prepared.constants))

    with standing_in(target), mock.patch.object(launch.Prepared, "__call__", note):
        yield launches


def _forget():
    """Clears all that was planned for another device."""
    for clear in (launch.hardware.cache_clear, launch.on_nvidia.cache_clear, make_plan.cache_clear, memo.forget):
        clear()


def launches(case, target):
    """The launches of one step. Meta tensors have no values, so a step that waited for the GPU would raise."""
    with capture(target) as found:
        trial = cases.trial(case, "cpu" if case.op in ("cutmix", "mixup") else "meta")  # Beta draws need values
        found.clear()
        trial.run()
    return found


def elements_per_thread(launch):
    """The input elements that a thread covers in one pass along the main path; None if that number varies."""
    constants, metadata = launch.constants, launch.compiled.metadata
    if isinstance(tile := constants.get("TILE"), Tile):
        elements = max(tile.planes, 1) * tile.depth * tile.rows * tile.columns
        if launch.compiled.name == "fastreg_forward" and constants["STEPS"].window:
            elements *= 2 if tile.paired else 4
    elif "ROWS" in constants:
        elements = constants["ROWS"] * constants["VECTOR"]
    else:
        return None
    return elements / (metadata.num_warps * metadata.target.warp_size)


class Code(NamedTuple):
    """A thread's view. The main path is the loop over tiles or, in a kernel without one, the way of a full block."""

    registers: int
    spilled_bytes: int
    instructions: int  # on the main path, like the rest
    loads: list[int]  # the bits of each global access
    stores: list[int]
    barriers: int  # and shuffles: any means that values move between threads
    bytes_in_flight: int | None  # the most that is being loaded at once; NVIDIA only
    float64: int  # instructions in the whole kernel, conversions included


class _Instruction(NamedTuple):
    labels: list[str]
    opcode: str
    operands: str
    jump: str | None
    conditional: bool


def _parse(text, pattern):
    instructions, labels = [], []
    for line in text.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels.append(label[1])
        elif found := re.match(pattern, line):
            opcode, operands = found["opcode"], found["operands"]
            jump = re.search(r"\.L\w+", operands) if re.match("BRA|s_c?branch", opcode) else None
            conditional = "@" in line or "cbranch" in opcode or bool(jump and re.search(r"P\d", operands))
            instructions.append(_Instruction(labels, opcode, operands, jump and jump[0], conditional))
            labels = []
    return instructions


def _bits(opcode):
    if words := re.search(r"dwordx(\d)", opcode):
        return 32 * int(words[1])
    sizes = {r"\.128": 128, r"\.64": 64, r"\.[US]16|short": 16, r"\.[US]8|byte": 8}
    return next((bits for pattern, bits in sizes.items() if re.search(pattern, opcode)), 32)


_LOAD, _STORE = re.compile(r"LDG\.|(global|buffer)_load"), re.compile(r"STG\.|(global|buffer)_store")
_FLOAT64 = re.compile(r"D(ADD|MUL|FMA|SETP|MNMX|MMA)|.*(F64|f64|64H)")
_BETWEEN_THREADS = re.compile(r"BAR|SHFL|STS|s_barrier|ds_")


def _widths(kind, opcodes):
    return [_bits(opcode) for opcode in opcodes if kind.match(opcode)]


def _labels(instructions):
    return {label: i for i, instruction in enumerate(instructions) for label in instruction.labels}


def _main_path(instructions):
    at = _labels(instructions)
    loops = [instructions[at[last.jump] : i + 1] for i, last in enumerate(instructions) if at.get(last.jump, i) < i]
    loops = [loop for loop in loops if any(_LOAD.match(instruction.opcode) for instruction in loop)]
    loops = [loop for loop in loops if all(instruction.opcode != "s_endpgm" for instruction in loop)]
    if loops:
        instructions = loops[-1]  # a loop over partial sums comes before it
    # Of the ways through, take that with the most full-width accesses, and then the fewest instructions.
    opcodes = [instruction.opcode for instruction in instructions]
    widest = max(_widths(_STORE, opcodes) or _widths(_LOAD, opcodes))
    at, end = _labels(instructions), len(instructions)
    best = {end: (0, 0, None)}
    for i, instruction in reversed(list(enumerate(instructions))):
        taken = end if instruction.opcode in ("EXIT", "s_endpgm") else i + 1
        if instruction.jump:
            taken = at[instruction.jump] if at.get(instruction.jump, 0) > i else end
        choices = [taken]
        if instruction.conditional:
            choices = [i + 1] if loops and taken == end else [taken, i + 1]
        following = max(choices, key=lambda j: best[j][:2])
        accesses, length, _ = best[following]
        wide = widest in _widths(_LOAD, [instruction.opcode]) + _widths(_STORE, [instruction.opcode])
        best[i] = (accesses + wide, length - 1, following)
    path, i = [], 0
    while i < end:
        path.append(instructions[i])
        i = best[i][2]
    return path


def _bytes_in_flight(path):
    """Loads are taken to return in order, so using one's result waits for those before it."""
    pending, most = [], 0
    for instruction in path:
        registers = [int(number) for number in re.findall(r"\bR(\d+)", instruction.operands)]
        used = [i for i, (filled, _) in enumerate(pending) if any(register in filled for register in registers)]
        pending = pending[used[-1] + 1 :] if used else pending
        if _LOAD.match(instruction.opcode):
            size = _bits(instruction.opcode) // 8
            pending.append((range(registers[0], registers[0] + max(1, size // 4)), size))
            most = max(most, sum(size for _, size in pending))
    return most


def disassemble(compiled):
    """The assembly, and the report of the resources that it uses."""
    if "amdgcn" in compiled.asm:
        return compiled.asm["amdgcn"], compiled.asm["amdgcn"]
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        commands = [tools.nvdisasm.path, "-c", "-ndf"], [tools.cuobjdump.path, "-res-usage"]
        return [subprocess.check_output([*c, cubin.name], text=True, stderr=subprocess.DEVNULL) for c in commands]


@functools.cache
def read_code(compiled):
    assembly, usage = disassemble(compiled)
    if "amdgcn" in compiled.asm:
        pattern, resources = r"\s+(?P<opcode>[a-z]+_\w+)(?P<operands>.*)", (r"\.vgpr_count:\s*", "ScratchSize: ")
    else:
        pattern = r"\s+/\*\w{4,}\*/\s+(@!?\w+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>.*)"
        resources = "REG:", "STACK:"
    instructions = _parse(assembly, pattern)
    path = _main_path(instructions)
    opcodes = [instruction.opcode for instruction in path]
    return Code(
        *(int(re.search(label + r"(\d+)", usage)[1]) for label in resources),
        len(opcodes),
        _widths(_LOAD, opcodes),
        _widths(_STORE, opcodes),
        sum(bool(_BETWEEN_THREADS.match(opcode)) for opcode in opcodes),
        None if "amdgcn" in compiled.asm else _bytes_in_flight(path),
        sum(bool(_FLOAT64.match(instruction.opcode)) for instruction in instructions),
    )
