"""Runs code once a module has been imported. It needs nothing of gpupool, which Python may lack."""

from __future__ import annotations

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in later)), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _Finder(name, action))
