"""The GPU benchmark, as far as it can be run without a GPU."""

import itertools
import re
import sys

import torch

from benchmarks import gpu


def test_without_a_gpu_it_says_so_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu"])
    assert gpu.main() == 2
    said = capsys.readouterr()
    assert "needs a CUDA GPU" in said.err and not said.out


def eager_rows(device):
    gpu.TURN = 4
    rows = gpu.rows(device, gpu.Size(layers=1, width=8, tokens=2, rows=2), rounds=1)
    step, stall, memory = (result for _, result in itertools.islice(rows, 3))
    assert re.match(r"[\d.]+ times [\d.]+ ms", step) and re.match(r"-?\d+ ms", stall)
    assert "MB at a rollback" in memory


def test_its_eager_measurements_run(on_device):
    on_device(eager_rows)
