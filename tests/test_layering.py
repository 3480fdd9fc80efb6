"""Imports go one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LEVELS = [
    ("fastreg_kernels",),
    ("fastreg.ops",),
    ("fastreg.nn", "fastreg.fusion", "fastreg.augment", "fastreg.training"),
    ("fastreg.pipeline", "fastreg.bench"),
    ("fastreg.cli", "fastreg.__main__"),
]
SOURCES = {
    ".".join(path.relative_to(root).with_suffix("").parts): path
    for root, package in ((ROOT, "fastreg"), (ROOT / "kernels", "fastreg_kernels"))
    for path in (root / package).rglob("*.py")
}


def level(module):
    """The package's own names are for the pipeline and the benchmarks, which use them as a user would."""
    found = (i for i, packages in enumerate(LEVELS) if f"{module}.".startswith(tuple(f"{p}." for p in packages)))
    return next(found, 3)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("tier", range(len(LEVELS)))
def test_nothing_imports_from_above(tier):
    modules = [module for module in SOURCES if level(module) == tier]
    ours = [(module, name) for module in modules for name in imports(SOURCES[module]) if name.startswith("fastreg")]
    assert ours
    assert [(module, name) for module, name in ours if level(name) > tier] == []


def test_kernels_is_not_a_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()
