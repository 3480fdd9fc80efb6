"""`fastreg export`."""

import argparse
import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from fastreg.pipeline import folder, saved
from fastreg.pipeline.classifier import Classifier
from fastreg.pipeline.errors import PipelineError, first_line, printable

_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
_MAX_BYTES = 2**31  # of one protobuf message
_TOLERANCE = 1e-3  # of the largest logit. The two runtimes sum in different orders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    saved.add_run_argument(parser)
    parser.add_argument("file", type=Path, metavar="FILE.onnx", help="the file to write")


def _random_images(model: Classifier, count: int) -> Tensor:
    """Example inputs: uint8 where the model takes that, and otherwise float32 in the units of its training data."""
    inputs = model.preprocess.inputs
    values = torch.rand(count, *inputs.shape, generator=torch.Generator().manual_seed(count))
    if inputs.other and (inputs.deep or inputs.uint8_scale is None):
        return values / inputs.other.scale + inputs.other.black
    return (values / (inputs.uint8_scale or 1 / 255)).clamp(max=255).byte()


def _as_onnx(model: Classifier) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of packages that are absent
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch calls its own deprecated code
        program = torch.onnx.export(
            model,
            (_random_images(model, 2),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which would publish the paths on this machine
    return program.model_proto.SerializeToString()


def _check(model: Classifier, content: bytes) -> float:
    """The largest difference between onnxruntime's logits and torch's, at batch sizes that were not traced."""
    import onnxruntime

    session, largest = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]), 0.0
    for count in (1, 3):
        expected = model(images := _random_images(model, count))
        difference = float((torch.from_numpy(session.run(None, {"images": images.numpy()})[0]) - expected).abs().max())
        if not difference <= _TOLERANCE * max(1.0, float(expected.abs().max())):
            raise PipelineError(f"onnxruntime's logits differ from torch's by {difference:.2g}")
        largest = max(largest, difference)
    return largest


@torch.no_grad()
def run(arguments: argparse.Namespace) -> int:
    folder.check_destination(arguments.file, ".onnx")
    if not all(map(find_spec, _PACKAGES)):
        raise PipelineError(f"export needs the onnx extra: pip install {' '.join(_PACKAGES)}")
    model = saved.load(arguments.run)
    if sum(tensor.nbytes for tensor in model.state_dict().values()) >= _MAX_BYTES:
        raise PipelineError(f"the weights are over the limit of {_MAX_BYTES >> 30} GiB for one ONNX file")
    try:
        difference = _check(model, content := _as_onnx(model))
    except Exception as error:  # the exporter and onnxruntime have many classes of error, with no common base
        raise PipelineError(f"{arguments.run} was not exported: {first_line(error)}") from error
    folder.write_whole(arguments.file, content)
    images = _random_images(model, 1)
    print(printable(f"Wrote {arguments.file}. In onnxruntime its logits are within {difference:.1g} of torch's."))
    print(
        f"It takes `images`, {images.numpy().dtype} of shape (N, {', '.join(map(str, images.shape[1:]))}), and gives "
        "`logits`. Its metadata has their names under `classes`."
    )
    return 0
