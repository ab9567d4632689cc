"""A quick, seeded slice of the benchmark: odd healthy runs keep their bits, and faults are rescued.

`python -m benchmarks.faults odd quiet matrix --terse` runs all of it.
"""

import pytest

from benchmarks.faults import terse
from benchmarks.faults.catalog import STYLES, Case
from benchmarks.faults.runner import run_all
from benchmarks.faults.scoring import Scores, clean, unprotected

ODD_RUNS = [
    ("augmentation", "loop"),
    ("tasks_in_turn", "step"),
    ("gan", "wrap"),
    ("contrastive_queue", "step"),
    ("q_learning", "loop"),
    ("ppo", "step"),
    ("k_fold", "loop"),
]
FAULTY_RUNS = [
    ("mlp_sgd", "ruined_weights", "wrap"),
    ("mlp_sgd", "slow_decay", "loop"),
    ("mlp_adam", "rate_x300_from_start", "loop"),
    ("mlp_adam", "wrong_labels", "step"),
    ("heavy_ball", "custom_optimizer_clip", "loop"),
]


def score(case):
    return Scores(dict(run_all([clean(case), unprotected(case), case])))


def story(case, scores):
    return "\n".join(terse.lines(case, scores, verbose=True))


@pytest.mark.parametrize(("job", "style"), ODD_RUNS)
def test_an_odd_healthy_run_ends_with_the_same_bits(job, style):
    case = Case(job, "none", 0, STYLES[style])
    scores = score(case)
    assert scores.same_bits(case), story(case, scores)


@pytest.mark.parametrize(("job", "fault", "style"), FAULTY_RUNS)
def test_a_harmful_fault_is_rescued(job, fault, style):
    case = Case(job, fault, 0, STYLES[style])
    scores = score(case)
    assert scores.hurts(case)
    assert scores.rescued(case), story(case, scores)
