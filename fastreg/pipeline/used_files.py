"""split.csv: which image files a run trained on, and which it held out."""

import csv
import io
from collections import Counter

from fastreg.pipeline import folder, spreadsheet
from fastreg.pipeline.data import Split
from fastreg.pipeline.errors import PipelineError


def write(place: folder.RunFolder, splits: dict[str, Split], names: list[str]) -> None:
    rows = [
        (path, names[label], name, images.digests[path].hex())
        for name, (images, labels) in splits.items()
        for path, label in sorted(zip(images.paths, labels.tolist(), strict=True))
    ]
    place.write(folder.SPLIT, spreadsheet.as_csv([("file", "label", "split", "sha256"), *rows]))


def read(place: folder.RunFolder) -> tuple[Counter[bytes], set[bytes]]:
    """The digests of the test files, and of the files that were only trained or validated on."""
    path = place.path / folder.SPLIT
    try:
        rows = csv.DictReader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""))
        pairs = [(row["split"], bytes.fromhex(row["sha256"])) for row in rows]
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        raise PipelineError(f"{path} is no longer as `fastreg train` wrote it") from error
    test = Counter(digest for split, digest in pairs if split == "test")
    return test, {digest for _, digest in pairs} - test.keys()
