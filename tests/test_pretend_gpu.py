"""Without a GPU, run the CUDA tests on the pretend one. That needs a process of its own."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from conftest import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("g++"), reason="the pretend GPU needs the compiler g++"),
    pytest.mark.skipif(torch.__version__ != "2.13.0+cpu", reason="the pretend GPU needs torch 2.13.0's CPU build"),
]


def pytest_on_pretend_gpu(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "pretend_gpu", "-p", "no:cacheprovider", *arguments]
    environment = os.environ | {"PYTHONPATH": str(folder / "tests")}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1500)


def test_the_gpu_tests_pass():
    done = pytest_on_pretend_gpu(ROOT, "-k", "cuda")
    summary = done.stdout.splitlines()[-1]
    assert done.returncode == 0 and "passed" in summary and "skipped" not in summary, done.stdout + done.stderr


def test_a_planted_copy_to_the_cpu_fails(tmp_path):
    ignored = shutil.ignore_patterns(".*", "weights", "docs", "runs", "in-progress")
    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=ignored)
    source = (copy / "train.py").read_text("utf-8")
    (copy / "train.py").write_text(source.replace("loss.detach()", "loss.detach().cpu()"), "utf-8")
    done = pytest_on_pretend_gpu(copy, "-x", "-k", "never_waits")
    assert done.returncode == 1 and "synchronizing CUDA operation: copy to cpu" in done.stdout
