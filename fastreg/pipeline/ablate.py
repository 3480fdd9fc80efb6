"""`fastreg ablate`."""

import argparse
from dataclasses import asdict

from rich import box
from rich.table import Column, Table

from fastreg.pipeline import ablation, display, folder, plots, processes, settings, variants
from fastreg.pipeline.errors import PipelineError, printable
from fastreg.pipeline.trainer import Record
from fastreg.tools.tuning.runner import Runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    variants.add_flags(parser, "ablate")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="runs of each variant (default: 3)")
    flags = ("data", "channels", "image_size", "epochs", "width", "batch_size", "lr", "precision", "flip")
    settings.add_flags(parser, flags, ablation.PLAIN)


def _table(runs: dict[str, list[Record]]) -> Table:
    rows = {name: ablation.summarise(variant) for name, variant in runs.items()}
    # Narrow enough for 80 characters: headings wrap between words, and figures never do.
    widths = {key: max(map(len, [*key.split(), *(row[key] for row in rows.values())])) for key in rows["none"]}
    columns = (Column(heading, justify="right", width=width) for heading, width in widths.items())
    table = Table(Column("Regularizer", no_wrap=True), *columns, title="Validation scores", box=box.SIMPLE_HEAD)
    for name, row in rows.items():
        table.add_row(name, *row.values())
    return table


def run(arguments: argparse.Namespace) -> int:
    if arguments.seeds < 1:
        raise PipelineError(f"--seeds must be at least 1, but is {arguments.seeds}")
    console, device = display.open_console(), processes.find_device(arguments.device)
    trainings = variants.Variants(ablation.PLAIN | settings.given_flags(arguments), device, console, ablation.measure)
    plain, scale = trainings.plain, trainings.dataset.scale

    place = folder.RunFolder(arguments.out or folder.new_default("ablate"))
    runs: dict[str, list[Record]] = {name: [] for name in ablation.VARIANTS}
    with place.claim():
        with display.progress_bar(console) as progress:
            runner = Runner(trainings.train, plain.epochs, progress)
            for name, each in runner.repeat("epochs", ablation.VARIANTS, range(arguments.seeds)):
                if each.diverged:
                    raise PipelineError(f"in the variant {name!r}, {each.record['error']}: try a lower --lr")
                runs[name].append(each.record)
        results = {"settings": asdict(plain), "variants": ablation.VARIANTS, "scale": scale, "runs": runs}
        place.write_json(folder.ABLATION_RESULTS, results)
        place.write(folder.ABLATION_FIGURE, plots.draw_ablation(runs))
    console.print(_table(runs))
    console.print(printable(f"{folder.ABLATION_FIGURE} and {folder.ABLATION_RESULTS} are in {place.path}"))
    return 0
