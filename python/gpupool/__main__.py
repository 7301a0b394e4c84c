"""The commands of `python -m gpupool`."""

import os
import sys
from pathlib import Path

from . import _library
from ._errors import UnsupportedError

_USAGE = """\
usage: python -m gpupool run SCRIPT [ARGUMENT...]
       python -m gpupool run -m MODULE [ARGUMENT...]
       python -m gpupool build-torch

run          Runs Python with gpupool as the allocator of PyTorch, CuPy and Numba, in its child
             processes too.
build-torch  Compiles the PyTorch adapter into GPUPOOL_CACHE and prints its path, for an image that
             will have no compiler. It needs no GPU."""


def main(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help"] | ["run" | "build-torch", "-h" | "--help"]:
            print(_USAGE)
        case ["run", _, *_]:
            _run(arguments)
        case ["build-torch"]:
            _build_torch()
        case _:
            print(_USAGE, file=sys.stderr)
            sys.exit(2)


def _build_torch() -> None:
    from . import _adapter

    try:
        import torch  # which loads its CUDA runtime, wherever that lies

        print(_adapter.build(_adapter.Torch(Path(torch.__file__).parent)))
    except (ImportError, UnsupportedError) as error:
        sys.exit(str(error))


def _run(arguments: list[str]) -> None:
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("gpupool run does not work with Python's -E, -I or -S: call install() instead")
    try:
        library = _library.find()
    except _library.LibraryError as error:
        sys.exit(str(error))

    paths = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "GPUPOOL_LIBRARY": library,
        "NUMBA_CUDA_MEMORY_MANAGER": "gpupool.numba",
    }
    # What comes before "-m gpupool" are the interpreter's own options, such as torchrun's -u.
    options = sys.orig_argv[1 : -len(arguments) - 1]
    if options and options[-1].endswith("m"):
        options[-1:] = [options[-1][:-1]] if options[-1] != "-m" else []
    # A new interpreter gives the script its usual globals, path, tracebacks and exit status.
    os.execve(sys.executable, [sys.executable, *options, *arguments[1:]], environment)


if __name__ == "__main__":
    main(sys.argv[1:])
