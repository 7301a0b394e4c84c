"""Runs a framework's own tests with gpupool as the allocator, a process for each module.

A test that fails is run again under the framework's own allocator, and counts unless it fails there
too.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

MODULE_TIMEOUT_S = 100


class Suite(NamedTuple):
    plugin: str  # the module in this directory that pytest loads first
    options: list[str]
    modules: list[str]
    under_gpupool: dict[str, str]  # environment variables
    under_stock: dict[str, str]


def skip(reason):
    print(reason)
    sys.exit(77)


def run(suite, module, settings):
    """Returns the outcome of each test, and what pytest printed."""
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.xml")
        options = ["-q", "--tb=short", "-pno:cacheprovider", f"-p{suite.plugin}"]
        options += ["--import-mode=importlib", f"--junitxml={report}", *suite.options]
        done = subprocess.run(
            ["timeout", str(MODULE_TIMEOUT_S), sys.executable, "-m", "pytest", *options, module],
            cwd=Path(__file__).parent,
            env=os.environ | settings | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        died = done.returncode < 0 or done.returncode > max(pytest.ExitCode)
        if died or not report.exists():
            return {"the process": "failed"}, f"{done.stdout}\nstatus {done.returncode}"
        cases = ElementTree.parse(report).iter("testcase")
        return {f"{c.get('classname')}.{c.get('name')}": outcome(c) for c in cases}, done.stdout


def outcome(case):
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def check(suite, module):
    start = time.monotonic()
    outcomes, printed = run(suite, module, suite.under_gpupool)
    if "failed" in outcomes.values():
        for test, stock in run(suite, module, suite.under_stock)[0].items():
            if stock == outcomes.get(test) == "failed":
                outcomes[test] = "failed without gpupool too"
    if ours := [test for test, each in outcomes.items() if each == "failed"]:
        print(printed[-6000:], "Only under gpupool:", *ours[:20], sep="\n")
    elif "failed without gpupool too" in outcomes.values():
        print(printed[-1000:])
    print(f"{Path(module).name} in {time.monotonic() - start:.0f} s:", count([*outcomes.values()]))
    return list(outcomes.values())


def count(outcomes):
    return ", ".join(f"{outcomes.count(kind)} {kind}" for kind in sorted(set(outcomes)))


def main(suite):
    if not os.environ.get("GPUPOOL_TEST_DEVICE", "").startswith("cuda"):
        skip("needs a GPU: set GPUPOOL_TEST_DEVICE=cuda")
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        modules = threads.map(lambda module: check(suite, module), suite.modules)
        outcomes = [each for module in modules for each in module]
    print("In all:", count(outcomes))
    too_few = outcomes.count("passed") < len(outcomes) / 2
    sys.exit("failed" in outcomes or too_few)
