"""`fastreg bench` with the measured bandwidth ceiling. Whole groups are recorded in benchmarks/results."""

import argparse
import sys

from benchmarks.native import ROOT, probe_ceiling
from fastreg.bench import command


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.record", description=__doc__)
    command.add_arguments(parser)
    arguments = parser.parse_args()
    if not (arguments.list or arguments.check_only):
        if arguments.device == "cpu" and not arguments.ceiling:
            arguments.ceiling = probe_ceiling()
        if not (arguments.out or arguments.cases or arguments.no_compile):
            arguments.out = ROOT / "benchmarks" / "results"
    return command.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
