"""Installs gpupool in PyTorch and CuPy as they are imported, and watches for Numba's resets.

`python -m gpupool run` puts this directory on PYTHONPATH, so that it reaches the script's Python
children too. It imports no framework itself.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from types import ModuleType
from typing import Any

_NUMBA_DRIVER = "numba.cuda.cudadrv.driver"


def _install(framework: ModuleType) -> None:
    name = framework.__name__
    if name == "torch" and framework.version.cuda is None:
        return  # it has no device memory to manage
    if importlib.util.find_spec("gpupool") is None:
        warnings.warn(f"{sys.executable} lacks gpupool, so {name} goes without", stacklevel=2)
    elif name == _NUMBA_DRIVER:  # NUMBA_CUDA_MEMORY_MANAGER does the rest
        importlib.import_module("gpupool._numba_reset").watch(framework)
    else:
        importlib.import_module(f"gpupool.{name}").install()


class _InstallAfterImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch", "cupy", _NUMBA_DRIVER):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in later)), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _install(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


def _run_the_file_that_this_one_hides() -> None:
    here = os.path.dirname(__file__)
    others = [path for path in sys.path if os.path.abspath(path) != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _InstallAfterImport())
_run_the_file_that_this_one_hides()
