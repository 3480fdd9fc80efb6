"""Imports go one way, and only one module of each package knows torch's private names."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each imports only from itself and from rows above it. "fastreg" is the package's own names.
LEVELS = [
    ("fastreg_kernels.torch_internals", "fastreg_kernels.steps"),
    ("fastreg_kernels",),
    ("fastreg_kernels.cpu", "fastreg_kernels.gpu"),
    ("fastreg.torch_internals",),
    ("fastreg.ops",),
    ("fastreg.fusion",),
    ("fastreg.nn", "fastreg.augment"),
    ("fastreg.training",),
    ("fastreg.tools",),
    ("fastreg",),
    ("fastreg.pipeline",),
    ("fastreg.bench",),
    ("fastreg.cli",),
    ("fastreg.__main__",),
]
LEVEL = {folder: level for level, folders in enumerate(LEVELS) for folder in folders}
TREES = {
    ".".join(path.relative_to(root).with_suffix("").parts): ast.parse(path.read_text(encoding="utf-8"))
    for root, package in ((ROOT, "fastreg"), (ROOT / "kernels", "fastreg_kernels"))
    for path in (root / package).rglob("*.py")
}


def folder(name):
    return max((each for each in LEVEL if f"{name}.".startswith(f"{each}.")), key=len)


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("importer", LEVEL)
def test_a_folder_imports_only_from_lower_ones(importer):
    modules = [module for module in TREES if folder(module) == importer]
    ours = [(module, name) for module in modules for name in imports(TREES[module]) if name.startswith("fastreg")]
    assert modules
    assert [pair for pair in ours if folder(pair[1]) != importer and LEVEL[folder(pair[1])] >= LEVEL[importer]] == []


def test_every_folder_has_a_level():
    assert [module for module in TREES if folder(module) == "fastreg"] == ["fastreg.__init__"]


def test_private_names_of_torch_and_frames_stay_out():
    def private(name):
        root, *parts = name.removesuffix(".__file__").removesuffix("._C").split(".")  # its library is looked up there
        return root in ("torch", "sys") and any(part[0] == "_" and part[-1] != "_" for part in parts if part)

    found = []
    for module, tree in TREES.items():
        attributes = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        if not module.endswith("torch_internals"):
            found += [(module, name) for name in (*imports(tree), *attributes) if "(" not in name and private(name)]
    assert found == []


def test_kernels_is_not_a_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()
