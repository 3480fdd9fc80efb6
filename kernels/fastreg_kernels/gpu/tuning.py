"""The numbers from which launch configurations follow. Nothing is autotuned; `benchmarks/gpu` sweeps them."""

from typing import NamedTuple

from fastreg_kernels.gpu.launch import INTERPRETED


class Tuning(NamedTuple):
    """All are powers of two. An H100 needs about 32 KB of loads in flight per multiprocessor to fill its bus."""

    threads: int = 128  # per program
    resident_threads: int = 512  # per multiprocessor: as many as fit at 128 registers each
    elementwise_vectors: int = 2  # 16-byte loads per thread in dropout and noise
    vectors: int = 8  # 16-byte loads per thread and step of a chain, over all its inputs
    row_bytes: int = 128  # of a tile's row, when rows are pixels
    small_plane: int = 64  # contiguous maps up to this size are tiled as columns
    planes: int = 1  # channels per program, for larger maps
    merged: int = 1024  # partial sums per step of a program that only adds them up


GPU = Tuning()
# The interpreter's time depends on the number of programs and steps, and hardly on their size.
INTERPRETER = Tuning(threads=512, elementwise_vectors=8, vectors=2, row_bytes=2048, planes=32, merged=16384)

current = INTERPRETER if INTERPRETED else GPU
