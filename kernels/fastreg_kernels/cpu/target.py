"""The processor that Numba generates code for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override it."""

from llvmlite import binding
from numba.core import codegen, config

TRIPLE = binding.get_process_triple()
NAME = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

IS_X86 = TRIPLE.startswith("x86")
HAS_MASKS = "+avx512bw" in FEATURES.split(",")  # masked loads and stores of any width cost no more than plain ones
# See `simd.fma_pairs`. The LLVM 15 of Numba 0.61 declares that instruction with other types.
HAS_BFLOAT16_PAIRS = "+avx512bf16" in FEATURES.split(",") and binding.llvm_version_info >= (16,)
HAS_FLOAT16 = not IS_X86 or "+f16c" in FEATURES.split(",")
