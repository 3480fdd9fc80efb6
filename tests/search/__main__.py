"""A long search: python -m tests.search --count N --seed S [--seconds T]. It exits with 1 if anything is wrong."""

import argparse
import collections
import math
import random
import sys
import time

from tests.search import spellings
from tests.search.oracle import Oracle, judge
from tests.search.programs import Program, draw_program
from tests.search.ways import COMPILERS, Way, draw_way

VERDICTS = ("right", "as in stock", "wrong")


def draw_cases(arguments):
    """A program's kernels take seconds to compile, so each is run in plain eager and in several other ways."""
    for index in range(arguments.count):
        rng = random.Random(f"{arguments.seed} {index}")
        oracle = Oracle(draw_program(rng))
        for way in (Way(), *(draw_way(rng, arguments.compilers) for _ in range(arguments.ways))):
            yield oracle, way


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many programs to draw")
    parser.add_argument("--ways", type=int, default=6, help="how many ways to draw for each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--compilers", nargs="*", choices=COMPILERS, default=COMPILERS, help="none, for a fast search")
    parser.add_argument(
        "--replay", metavar="CASE", help="run only this 'Program(...), Way(...)', as a search printed it"
    )
    parser.add_argument("--attention", action="store_true", help="draw attention written by hand instead")
    arguments = parser.parse_args()
    if arguments.attention:
        drawn = (spellings.draw_spelling(random.Random(f"{arguments.seed} {i}")) for i in range(arguments.count))
        found = [fault for spelling in drawn for fault in spellings.faults(spelling)]
        print(*found, f"{len(found)} faults in {arguments.count} spellings", sep="\n")
        return int(bool(found))
    cases = draw_cases(arguments)
    if arguments.replay:
        program, way = eval(arguments.replay, {"Program": Program, "Way": Way})
        cases = [(Oracle(program), way)]

    tally, programs, end = collections.defaultdict(collections.Counter), set(), time.monotonic() + arguments.seconds
    for oracle, way in cases:
        verdict, faults = judge(oracle, way)
        programs.add(oracle.program)
        for row in ["all", *([f"{name}={value}" for name, value in way.features().items()] or ["plain eager"])]:
            tally[row][verdict] += 1
        if faults:
            print(f'--replay "{oracle.program}, {way}"', *faults, sep="\n    ", flush=True)
        if time.monotonic() > end:
            break

    print(f"\n{f'{len(programs)} programs':36}", *(f"{verdict:>12}" for verdict in VERDICTS))
    for row, counts in sorted(tally.items()):
        print(f"{row:36}", *(f"{counts[verdict]:12}" for verdict in VERDICTS))
    return int(tally["all"]["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
