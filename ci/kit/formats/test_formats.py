"""Replays and views files that real programs write, and leaves them in the log directory."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).parent
OUT = Path(os.environ["GPUPOOL_KIT_LOGS"])
DEVICE = os.environ["GPUPOOL_TEST_DEVICE"]
RMM = Path("build/bench/rmm").absolute()

ON_HOST = DEVICE.startswith("host")
needs_gpu = pytest.mark.skipif(ON_HOST, reason="PyTorch needs a GPU")


def run(*command, **env):
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=100, check=False
    )
    assert done.returncode == 0, f"{command}: status {done.returncode}\n{done.stderr[-3000:]}"
    return done.stdout


def write_rmm_log(path):
    nvcc = shutil.which("nvcc")
    if not nvcc:
        pytest.skip("RMM needs the CUDA toolkit's headers")
    cuda = Path(nvcc).resolve().parents[1]
    includes = [f"-isystem{d}" for d in (RMM / "include", RMM / "include/rapids", cuda / "include")]
    libraries = [f"-L{RMM}/lib64", "-lrmm", "-lrapids_logger", f"-L{cuda}/lib64", "-lcudart"]
    compiler = ["g++", "-std=c++20", "-Wall", "-Wextra", "-Werror", *includes]
    run(*compiler, HERE / "rmm_log.cc", "-o", "build/rmm_log", *libraries)
    return run("build/rmm_log", path, LD_LIBRARY_PATH=f"{RMM}/lib64:{cuda}/lib64")


def write_snapshot(path):
    return run(
        *(sys.executable, HERE / "train.py", path),
        PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{'expandable' in path.name}",
        TORCH_SYMBOLIZE_MODE="dladdr",  # the default takes long over C++ frames
    )


def write_recording(path):
    return run(sys.executable, "-m", "gpupool", "run", HERE / "train.py", GPUPOOL_TRACE=str(path))


WRITERS = {
    "formats-rmm.csv": write_rmm_log,
    "formats-torch.pickle": write_snapshot,
    "formats-torch-expandable.pickle": write_snapshot,
    "formats-recording.csv": write_recording,
}


@pytest.fixture(scope="module")
def written():
    """Starts all the programs at once, and gives a function that waits for one's own figures."""
    with ThreadPoolExecutor(len(WRITERS)) as threads:
        jobs = {
            name: threads.submit(write, OUT / name)
            for name, write in WRITERS.items()
            if write is write_rmm_log or not ON_HOST
        }
        yield lambda name: json.loads(jobs[name].result().splitlines()[-1])


def replay_and_view(name, device=DEVICE):
    path = OUT / name
    report = json.loads(run("build/gpupool", "replay", path, "--device", device, "--json"))
    print(report)
    assert report["fits"]
    assert not report["cut_short"]
    run("build/gpupool", "view", path, "-o", path.with_suffix(".html"))
    page = path.with_suffix(".html").read_text()
    assert f'"events":{report["events"]},' in page
    return report, page


def test_rmm_log(written):
    expected = written("formats-rmm.csv")
    report, _ = replay_and_view("formats-rmm.csv")
    assert {key: report[key] for key in expected} == expected


@needs_gpu
@pytest.mark.parametrize("name", ["formats-torch.pickle", "formats-torch-expandable.pickle"])
def test_snapshot(written, name):
    expected = written(name)
    report, page = replay_and_view(name)
    assert report["peak_live_bytes"] == expected["peak_live_bytes"]
    assert report["pytorch"]["peak_reserved_bytes"] == expected["peak_reserved_bytes"]
    assert '"label":"train.py:' in page
    assert '"label":"allocated before the history began"' in page


@needs_gpu
@pytest.mark.parametrize("device", [DEVICE, "host"])
def test_recording_replays_within_two_percent(written, device):
    expected = written("formats-recording.csv")
    report, _ = replay_and_view("formats-recording.csv", device)
    print("the run:", expected)
    for key, value in expected.items():
        assert report[key] == pytest.approx(value, rel=0.02), key
