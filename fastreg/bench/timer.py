"""Takes Python and the launches out of a timing on a GPU."""

import functools

import torch

from fastreg.tools.timing import Run


def _replay(graph: torch.cuda.CUDAGraph, _owner_of_its_tensors: Run) -> None:
    graph.replay()


def graphed(run: Run) -> Run:
    """The run, captured as a CUDA graph."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return functools.partial(_replay, graph, run)
