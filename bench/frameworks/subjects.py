"""A process for each allocator, since PyTorch chooses one as it is imported."""

import faulthandler
import json
import multiprocessing
import os
import statistics
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

DEFAULT, OURS = "PyTorch default", "gpupool"
SETTINGS = {
    DEFAULT: "backend:native",
    "PyTorch expandable segments": "expandable_segments:True",
    "PyTorch cudaMallocAsync": "backend:cudaMallocAsync",
    OURS: "backend:native",
}


class JobError(Exception):
    pass


def _serve(name: str, orders: Connection) -> None:
    faulthandler.enable()
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = SETTINGS[name]
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # deterministic kernels need it
    os.environ["OMP_NUM_THREADS"] = "2"
    if name == OURS:
        import gpupool.torch

        gpupool.torch.install()
    from jobs import Jobs

    jobs = Jobs()
    while True:
        job, arguments = orders.recv()
        try:
            orders.send(getattr(jobs, job)(*arguments))
        except Exception:
            orders.send(JobError(f"{job} under {name}: {traceback.format_exc()}"))


class Subject:
    def __init__(self, name: str) -> None:
        self.name = name
        self._orders, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        fork.Process(target=_serve, args=(name, theirs), daemon=True).start()
        theirs.close()

    def begin(self, job: str, *arguments: object) -> None:
        self._orders.send((job, arguments))

    def do(self, job: str, *arguments: object) -> Any:
        self.begin(job, *arguments)
        return results([self])[self.name]


def start() -> list[Subject]:
    if not os.environ.get("GPUPOOL_TEST_DEVICE", "cuda").startswith("cuda"):
        print("needs a GPU")
        sys.exit(77)
    return [Subject(name) for name in SETTINGS]


def results(subjects: Sequence[Subject]) -> dict[str, Any]:
    """Waits for the jobs that were begun, all of them even if one has failed."""
    answers = {}
    for subject in subjects:
        try:
            answers[subject.name] = subject._orders.recv()
        except (EOFError, ConnectionError):
            sys.exit(f"The process for {subject.name} died.")
    for answer in answers.values():
        if isinstance(answer, JobError):
            raise answer
    return answers


def together(subjects: Sequence[Subject], job: str, *arguments: object) -> dict[str, Any]:
    for subject in subjects:
        subject.begin(job, *arguments)
    return results(subjects)


def report(row: str, subject: str, unit: str, samples: Sequence[float]) -> None:
    figures = {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}
    labels = {"row": row, "interface": "PyTorch", "subject": subject, "unit": unit}
    print(json.dumps(labels | {key: round(value, 4) for key, value in figures.items()}), flush=True)
