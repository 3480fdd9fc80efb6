"""Trains the pipeline's recipes on Fashion-MNIST, and records their results: python -m benchmarks.recipes NAME..."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from time import perf_counter

from benchmarks.native import ROOT
from fastreg.bench import measure
from fastreg.bench.case import Settings

RECORD = ROOT / "benchmarks" / "results" / "training_recipes.json"
FLAGS = {
    "reference": "--track-test",
    "fast": "--recipe fast",
    "fast_torch": "--recipe fast --impl torch",
    "best": "--recipe best",
}


def train(name, folder):
    command = [sys.executable, "-m", "fastreg", "train", "--data", "fashion-mnist", *FLAGS[name].split()]
    start = perf_counter()
    subprocess.run([*command, "--out", folder], check=True)
    seconds, metrics = perf_counter() - start, json.loads((folder / "metrics.json").read_bytes())
    scores = {key: value for key, value in metrics.items() if key.startswith("test_") and isinstance(value, float)}
    return scores | {"command_seconds": round(seconds), "settings": metrics["settings"]}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("names", nargs="+", choices=FLAGS, metavar="NAME", help=", ".join(FLAGS))
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where the runs' folders go (default: runs)")
    arguments = parser.parse_args()
    for name in arguments.names:
        run = train(name, arguments.out / name) | {"conditions": measure.conditions(Settings(), {})}
        runs = json.loads(RECORD.read_bytes()) if RECORD.exists() else {}
        RECORD.write_text(json.dumps(runs | {name: run}, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
