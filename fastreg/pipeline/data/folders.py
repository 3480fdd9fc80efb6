"""Lists a folder with a folder of images for each class, with or without train, val and test folders between."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fastreg.pipeline import folder
from fastreg.pipeline.data import opening
from fastreg.pipeline.data.listing import SPLITS, Listing, some
from fastreg.pipeline.errors import PipelineError

_CLUTTER = {"thumbs.db", "ehthumbs.db", "ehthumbs_vista.db", "desktop.ini", "icon\r", "__macosx", "@eadir"}
_SPLIT_WORD = re.compile(f"({'|'.join(SPLITS)})(?:s|set|data|images)?")
_SUFFIXES_SINCE_FORMAT_4 = (".avif", ".tif", ".tiff")

Names = tuple[str, ...]  # of the folders from the root down to a file


def composed(name: str) -> str:
    """The name in Unicode's composed form. macOS stores an accent as a separate character, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def is_image(path: str) -> bool:
    return path.lower().endswith(opening.SUFFIXES)


def _entries(path: str) -> list[os.DirEntry]:
    """The folder's entries without hidden files, clutter and runs' outputs, sorted alike on every system."""
    with os.scandir(path) as found:
        entries = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER]
    if any(entry.name in folder.OUTPUTS and not is_image(entry.name) for entry in entries):
        entries = [entry for entry in entries if entry.name not in folder.OUTPUTS]
    return sorted(entries, key=lambda entry: (composed(entry.name), entry.name))


def walk(path: str, names: Names = (), above: tuple[str, ...] = ()) -> Iterator[tuple[Names, str]]:
    """Every file, with the names of the folders that lead to it."""
    if (real := os.path.realpath(path)) in above:  # a symbolic link to an ancestor
        return
    for entry in _entries(path):
        if entry.is_dir():
            yield from walk(entry.path, (*names, composed(entry.name)), (*above, real))
        elif entry.is_file() or not os.path.exists(entry.path):  # a dangling link counts, as a broken image
            yield names, entry.path


def has_classes(root: Path) -> bool:
    return any(names and is_image(path) for names, path in walk(str(root)))


def _split_in(name: str) -> str | None:
    """The split that a name such as training_set, seg_test or ValData mentions."""
    words = (word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
    mentioned = {SPLITS[found[1]] for word in words if (found := _SPLIT_WORD.fullmatch(word))}
    return mentioned.pop() if len(mentioned) == 1 else None


def _unwrapped(names: Names) -> Names:
    """Unpacking an archive often doubles a split's folder, as in training_set/training_set/cats."""
    return names[1:] if len(names) > 1 and names[0] == names[1] and _split_in(names[0]) else names


def _subfolders(folders: set[Names]) -> dict[str, set[str]]:
    """For each top folder, the folders in it that lead to images."""
    inside: dict[str, set[str]] = {}
    for top, *below in sorted(filter(None, folders)):
        inside.setdefault(top, set()).update(below[:1])
    return inside


def _named_splits(inside: dict[str, set[str]]) -> dict[str, str]:
    """The split that each top folder's name stands for, if it has one."""
    splits = {top: SPLITS[top.lower()] for top in inside if top.lower() in SPLITS}
    loose = dict(splits)
    for split in set(SPLITS.values()) - set(splits.values()):
        if len(tops := [top for top in inside if _split_in(top) == split]) == 1:
            loose[tops[0]] = split
    # Names such as freight_train and test_tube are classes, unless the same folders are found in both.
    classes = set().union(*(inside[top] for top, split in loose.items() if split == "train"))
    confirmed = len(loose) == len(inside) or any(inside[top] & classes for top in loose if loose[top] != "train")
    return loose if confirmed else splits


def _check_not_splits(root: Path, folders: set[Names]) -> None:
    """Refuses top folders that would be taken for classes, although they look like splits or batches."""
    by_top: dict[str, list[Names]] = {}
    for names in sorted(filter(None, folders)):
        by_top.setdefault(names[0], []).append(names)
    inside = {}
    for top, paths in by_top.items():  # at the first depth where the folders branch
        depth = max(1, min(len(os.path.commonprefix(paths)), max(map(len, paths)) - 1))
        inside[top] = {names[depth] for names in paths if len(names) > depth}
    widest = max(inside, key=lambda top: len(inside[top]))
    for top, own in inside.items():
        shared = sorted(own & inside[widest])
        if top != widest and len(inside[widest]) > 1 and shared and 2 * len(shared) >= len(own):
            raise PipelineError(
                f"in {root}, {widest} and {top} both hold {some(shared, 3)}, so they could be splits or classes: "
                "rename splits to train, val and test, or move classes into a folder called train"
            )
    if 2 * sum(bool(_split_in(top)) for top in inside) > len(inside) > 1 and len(set(map(_split_in, inside))) > 1:
        raise PipelineError(f"{root} needs a train folder with a folder for each class in it")


def _splits(root: Path, folders: set[Names], older: bool) -> dict[str, str]:
    """The split of each top folder, or {} if they are classes. "train" can be a class, beside "bus" and "car"."""
    inside = _subfolders(folders)
    splits = _named_splits(inside)
    if not any(inside[top] for top, split in splits.items() if split == "train"):
        if all(top.lower() in SPLITS for top in inside):
            raise PipelineError(f"{root} needs a train folder with a folder for each class in it")
        if not older:
            _check_not_splits(root, folders)
        return {}
    if older:
        splits = {top: split for top, split in splits.items() if top.lower() in SPLITS}
    if len(splits) == 1 and (others := sorted(inside.keys() - splits.keys())):
        raise PipelineError(
            f"in {root}, the folder {next(iter(splits))} could be a split or a class beside {others[0]}: "
            "pass that folder as --data, or rename it"
        )
    return splits


def _empty_classes(root: Path, splits: dict[str, str], classes: set[str]) -> list[str]:
    """The folders at the depth of the classes that hold no image."""
    parents = [str(root)]
    if splits:
        tops = [entry for entry in _entries(str(root)) if splits.get(composed(entry.name)) == "train"]
        parents = [inner if os.path.isdir(inner := os.path.join(top, top.name)) else top.path for top in tops]
    entries = (entry for parent in parents for entry in _entries(parent))
    return [entry.name for entry in entries if entry.is_dir() and composed(entry.name) not in classes]


def find(root: Path, older: bool = False) -> Listing:
    """Lists the images by split and class. `older` uses format 3's rules, with fewer file types and split names."""
    files = []
    skipped: dict[str, list[str]] = {}
    for names, path in walk(str(root)):
        if is_image(path) and not (older and path.lower().endswith(_SUFFIXES_SINCE_FORMAT_4)):
            files.append((_unwrapped(names), path))
        else:
            skipped.setdefault(f"not {opening.KINDS}", []).append(path)
    splits = _splits(root, {names for names, _ in files}, older)
    found: dict[str, list[tuple[str, str]]] = {}
    for names, path in files:
        split, below = (splits.get(names[0]), names[1:]) if splits and names else ("train", names)
        if split and below:
            found.setdefault(split, []).append((below[0], path))
        else:
            skipped.setdefault("in no class's folder", []).append(path)
    notes = [f"Skipped files that are {why}: {len(paths):,}, such as {paths[0]}" for why, paths in skipped.items()]
    if empty := _empty_classes(root, splits, {name for name, _ in found["train"]}):
        notes.append(f"Skipped folders that hold no image, and so are no class: {some(empty)}")
    return Listing(str(root), found, notes)
