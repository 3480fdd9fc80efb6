"""Imports go one way, and only one module of each package knows torch's private names."""

import ast
import re
from pathlib import Path

import pytest
import torch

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


FRAMES = {"currentframe", "_getframe", "f_back", "f_locals", "co_names", "co_consts", "co_code", "get_instructions"}
OWNERS = (
    torch.Tensor,
    torch.nn.BatchNorm2d(1),
    torch.nn.TransformerDecoderLayer(2, 1, 1),
    torch.fx.Node,
    torch.fx.Graph,
)
# Those that torch's objects have, and those that its wrappers give a module.
TORCHS = {name for owner in OWNERS for name in dir(owner) if re.match("_[a-z]", name)}
GIVEN = re.compile("_fsdp|_orig_mod|_is_replica|_former_parameters|_ddp")


def trespasses(tree):
    """Torch's private names, and any look at frames or bytecode. A class may use what it has or inherits."""
    for node in ast.walk(tree):
        name = getattr(node, "attr", None) or (isinstance(node, ast.Constant) and node.value)
        if isinstance(name, str) and not (
            isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "super()")
        ):
            yield from [name] * (name in FRAMES or name in TORCHS or bool(GIVEN.match(name)))
    attributes = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    for name in (*imports(tree), *attributes):
        root, *parts = name.split(".")
        private = root == "torch" and "(" not in name and any(re.match("_[^_]", part) for part in parts)
        yield from [name] * (private or root == "dis" or name == "inspect.stack" or not FRAMES.isdisjoint(parts))


@pytest.mark.parametrize(
    "source",
    [
        "inspect.currentframe()",
        "from inspect import currentframe",
        "sys._getframe(1)",
        "forward.__code__.co_names",
        "layer._parameters",
        "vars(layer).get('_fsdp_use_orig_params')",
        "layer._fsdp_use_orig_params",
        "torch._C._is_tracing()",
        "from torch._dynamo import config",
    ],
)
def test_the_search_for_private_names_finds(source):
    assert list(trespasses(ast.parse(source)))


def test_private_names_of_torch_and_frames_stay_out():
    outside = {module: tree for module, tree in TREES.items() if not module.endswith("torch_internals")}
    assert [(module, name) for module, tree in outside.items() for name in trespasses(tree)] == []


def test_kernels_is_not_a_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()
