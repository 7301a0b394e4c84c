"""`python -m gpupool run SCRIPT` runs an unchanged script with gpupool as its GPU allocator."""

import os
import sys
from pathlib import Path

from . import _library

_USAGE = """\
usage: python -m gpupool run SCRIPT [ARGUMENT...]
       python -m gpupool run -m MODULE [ARGUMENT...]

Runs Python with gpupool as the allocator of PyTorch, CuPy and Numba, in its child processes too."""


def main(arguments: list[str]) -> None:
    if arguments in (["-h"], ["--help"], ["run", "-h"], ["run", "--help"]):
        print(_USAGE)
        return
    if len(arguments) < 2 or arguments[0] != "run":
        print(_USAGE, file=sys.stderr)
        sys.exit(2)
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
