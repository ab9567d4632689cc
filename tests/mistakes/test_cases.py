"""A slice of the benchmark of mistakes: each script in one style of loop."""

import gc
import multiprocessing

import pytest

from benchmarks.mistakes import runner
from benchmarks.mistakes.runner import CASES, SETS
from tests.survival import launch

WITH_WORKERS = ("Workers", "Stream", "Generator")


def slice_of(faulty, ranks=1):
    """The accumulating loop where there is one, since it reports its validations."""
    return [
        (name, "accumulating" if "accumulating" in case.styles and "Stream" not in name else style)
        for name, case in CASES.items()
        if (bool(case.detector), case.ranks) == (faulty, ranks) and name not in SETS["held-out"]
        for style in case.styles[:1]
    ]


def run(name, style):
    if any(word in name for word in WITH_WORKERS) or multiprocessing.active_children():
        gc.collect()  # an earlier test's loader must not pass for this script's
    return runner.run(name, style, ".")


@pytest.mark.parametrize(("name", "style"), slice_of(faulty=True))
def test_a_mistake_is_named_once_and_by_its_own_detector(name, style):
    [decision] = run(name, style).named
    assert (decision.detector, decision.actions) == (CASES[name].detector, ["alert"])
    assert decision.advice


@pytest.mark.parametrize(("name", "style"), slice_of(faulty=False))
def test_a_sound_script_raises_no_alarm(name, style):
    result = run(name, style)
    assert result.named == [] and result.failed_checks == []


def test_two_ranks_agree_and_a_bypassed_ddp_is_not_filed_as_nan(tmp_path):
    runs = slice_of(faulty=True, ranks=2) + slice_of(faulty=False, ranks=2)
    first, second = runner.run_on_two_ranks(runs, tmp_path, launch.START_METHOD)
    for mine, theirs in zip(first, second, strict=True):
        found = [decision.detector for decision in mine.decisions]
        assert "nan" not in found and not mine.failed_checks, mine.case
        assert [d.detector for d in mine.named] == [mine.expected] * bool(mine.expected), mine.case
        assert [d.message for d in mine.decisions] == [d.message for d in theirs.decisions]
