"""Builds the library and the abi3 module into the wheel."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeParts(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not shutil.which(os.environ.get("GO", "go")):
            raise RuntimeError("Building gpupool from source needs Go: see https://go.dev/dl/")
        library = Path(self.root, "build/libgpupool.so")
        module = library.with_name("_native.abi3.so")
        subprocess.run(["make", "build/libgpupool.so"], cwd=self.root, check=True)
        subprocess.run(
            ["sh", "python/native/build.sh", sys.executable, module], cwd=self.root, check=True
        )
        for path in library, module:
            build_data["force_include"][str(path)] = f"gpupool/{path.name}"
        # The PyTorch adapter is compiled where it is used.
        header = Path(self.root, "include/gpupool.h")
        build_data["force_include"][str(header)] = "gpupool/_torch/gpupool.h"
        build_data["pure_python"] = False
        build_data["tag"] = "cp311-abi3-" + sysconfig.get_platform().replace("-", "_")
