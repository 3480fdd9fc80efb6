"""Lets `import fastreg.nn.init` and the like give torch.nn's own submodules."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_OURS, _TORCHS = "fastreg.nn.", "torch.nn."


class _Aliases:
    """A finder and its loader."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        # fastreg.nn's own files come first: see `serve`.
        first_level = name.count(".") == 2
        if name.startswith(_OURS) and first_level == (self is _FIRST_LEVEL) and importlib.util.find_spec(_stock(name)):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        stock = _stock(module.__name__)
        importlib.import_module(stock)
        # With its loaded submodules, whose import would otherwise overwrite attributes such as utils.weight_norm.
        for name, loaded in list(sys.modules.items()):
            if f"{name}.".startswith(f"{stock}."):
                sys.modules[_OURS + name.removeprefix(_TORCHS)] = loaded
        # Python would find the rest in torch's folders, and run them a second time under our name.
        if _DEEPER not in sys.meta_path:
            sys.meta_path.insert(0, _DEEPER)


_FIRST_LEVEL, _DEEPER = _Aliases(), _Aliases()


def _stock(name: str) -> str:
    return _TORCHS + name.removeprefix(_OURS)


def serve(path: list[str]) -> None:
    """Add a last entry to fastreg.nn's `__path__` that finds torch.nn's submodules."""
    entry = str(Path(__file__).with_name("torch.nn"))
    path.append(entry)
    sys.path_importer_cache[entry] = _FIRST_LEVEL  # type: ignore[assignment]
