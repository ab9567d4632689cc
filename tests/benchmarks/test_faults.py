"""The benchmark is sound: no fault is the script's write, and its verdicts can go either way."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from benchmarks.faults import cache, catalog, runner
from benchmarks.faults.__main__ import main
from benchmarks.faults.catalog import JOBS, Case
from benchmarks.faults.data import take
from benchmarks.faults.faults import Fault
from benchmarks.faults.odd import train
from benchmarks.faults.peers import Arm
from benchmarks.faults.scoring import Scores, clean


@pytest.mark.parametrize("held_out", [False, True])
def test_no_fault_writes_ordinary_weights_between_updates(held_out):
    """Such a write would count as the script's own change, and be left alone."""
    job = JOBS["mlp_adam"]
    for kind in catalog.faults(held_out).values():
        if kind.strike is Fault.strike:
            continue
        fault, model = kind("mlp_adam", job, 0), job.model()
        optimizer, batch = job.optimizer(model.parameters()), take(fault.data.train, slice(8))
        fault.loss(model, batch).backward()
        optimizer.step()
        before = parameters_to_vector(model.parameters())
        fault.step = fault.start
        fault.strike(model, optimizer, batch)
        after = parameters_to_vector(model.parameters())
        assert torch.equal(before, after) or not after.abs().max() < 1e10, kind.__name__


class DrawsANumber(Arm):
    def validated(self, loss):
        torch.rand(1)


def test_an_odd_run_repeats_its_bits_unless_the_arm_leaves_a_trace():
    case = Case("raw_inputs", "none", 0, "autopilot")
    job = catalog.ODD_JOBS[case.job]
    scores = Scores({clean(case): train(job, 0, Arm), case: train(job, 0, Arm)})
    assert scores.same_bits(case)
    scores.results[case] = train(job, 0, DrawsANumber)
    assert not scores.same_bits(case)


def test_a_cached_result_is_the_one_that_was_run():
    case = Case("mlp_sgd", "slow_decay", 0, "unprotected")
    result = runner.run_case(case)
    assert runner.load(case) == result
    assert runner.load(case._replace(seed=1)) is None
    assert runner.load(case._replace(arm="autopilot")) is None


def random_numbers():
    return torch.rand(3)


def test_cached_tensors_leave_the_generator_alone(monkeypatch):
    monkeypatch.setattr(cache, "code_of", str)  # this module is not one of the benchmark's
    before = torch.get_rng_state()
    assert torch.equal(cache.tensors(random_numbers), cache.tensors(random_numbers))
    assert torch.equal(torch.get_rng_state(), before)


def test_the_command_lists_a_miss_and_keeps_run_folders(tmp_path, capsys):
    filters = "--jobs mlp_sgd --faults zeroed_weights --arms unprotected autopilot"
    main(["wider", *filters.split(), "--terse", "--keep", str(tmp_path / "kept")])
    output = capsys.readouterr().out
    assert "MISS mlp_sgd zeroed_weights 0 unprotected" in output
    assert "== wider, autopilot: rescued 1/1" in output
    assert (tmp_path / "kept/mlp_sgd-zeroed_weights-0-autopilot/run").is_dir()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("odd --jobs gann", "no job is named gann"),
        ("odd --faults slow_noise", "--faults is only for"),
        ("matrix --held-out", "no set is named matrix"),
        ("quiet --jobs gan", "make no case"),
    ],
)
def test_the_command_names_what_it_cannot_run(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert cause in capsys.readouterr().err
