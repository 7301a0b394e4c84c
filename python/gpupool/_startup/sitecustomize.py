"""Installs gpupool in PyTorch and CuPy as they are imported.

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

from _gpupool_after_import import after_import


def _install(framework: ModuleType) -> None:
    name = framework.__name__
    if name == "torch" and framework.version.cuda is None:
        return  # it has no device memory to manage
    if importlib.util.find_spec("gpupool") is None:
        warnings.warn(f"{sys.executable} lacks gpupool, so {name} goes without", stacklevel=2)
    else:
        importlib.import_module(f"gpupool.{name}").install()


def _run_the_file_that_this_one_hides() -> None:
    here = os.path.dirname(__file__)
    others = [path for path in sys.path if os.path.abspath(path) != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


after_import("torch", _install)
after_import("cupy", _install)
_run_the_file_that_this_one_hides()
