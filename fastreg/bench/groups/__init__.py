"""The groups. Each module here lists its `GROUPS`, and imports what only they need as it builds a case."""

import importlib
import pkgutil

from fastreg.bench.case import Group


def all_groups() -> dict[str, Group]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {group.name: group for module in modules for group in module.GROUPS}
