"""The `fastreg` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import fastreg
from fastreg.pipeline.errors import PipelineError, printable

# Each module has add_arguments(parser) and run(arguments) -> int. Only the chosen one is imported.
COMMANDS = {
    "train": ("fastreg.pipeline.train", "train a regularized CNN, or fine-tune a pretrained network"),
    "evaluate": ("fastreg.pipeline.evaluate", "score a run class by class, on its own test set or on other data"),
    "export": ("fastreg.pipeline.export", "write a run's model as an ONNX file, with its class names"),
    "predict": ("fastreg.pipeline.predict", "print each image's path, class and probability, separated by tabs"),
    "tune": ("fastreg.pipeline.tune", "search for the regularizers that help, and print the flags to train with"),
    "ablate": ("fastreg.pipeline.ablate", "show what each regularizer buys"),
    "bench": ("fastreg.bench.command", "time the kernels against stock torch"),
    "check": ("fastreg.tools.check", "verify every kernel against float64 on this machine"),
}
EXAMPLES = {  # bench sets its own
    "train": "--data photos --out runs/mine",
    "evaluate": "runs/mine --data more-photos",
    "export": "runs/mine model.onnx",
    "predict": "runs/mine cat.jpg new-photos --top-k 3",
    "tune": "--data photos --trials 10",
    "ablate": "--seeds 1 --epochs 10",
    "check": "dropout --device cpu",
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    epilog = "example: fastreg train --help"
    parser = argparse.ArgumentParser(prog="fastreg", description=fastreg.__doc__, epilog=epilog)
    parser.add_argument("--version", action="version", version=f"fastreg {fastreg.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in COMMANDS.items():
        example = f"example: fastreg {name} {EXAMPLES[name]}" if name in EXAMPLES else None
        command = commands.add_parser(name, help=summary, description=summary, epilog=example)
        if name in argv[:1]:
            importlib.import_module(module).add_arguments(command)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        return importlib.import_module(COMMANDS[arguments.command][0]).run(arguments)
    except (PipelineError, OSError) as error:
        print(printable(f"fastreg {arguments.command}: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(printable("; ".join([f"fastreg {arguments.command}: interrupted", *interrupt.args])), file=sys.stderr)
        return 130
