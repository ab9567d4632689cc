import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autopilot.records import Observation
from autopilot.trackers.points import BatchReader, Downsampler
from tests.trackers.support import EPOCH, Run


def batches(run, thin=True):
    reader = BatchReader(run.journal, 0, {}, thin)
    found = [reader.read(final=True)]
    while found[-1].more:
        found.append(reader.read(final=True))
    return found


def series(run, name, thin=True):
    return [(p.step, p.value) for b in batches(run, thin) for p in b.points if p.name == name]


def test_a_long_fast_run_keeps_its_spikes_and_validation_in_few_points():
    run = Run().train(20_000).train(1, loss=99.0).train(7).train(1, loss=-5.0)
    for _ in range(50):
        run.train(3).writer.write(Observation("eval", run.step, EPOCH, {"val_loss": 1.0}))
    run.train(10_000).end()
    loss = series(run, "loss")
    assert {(1, 1), (20_001, 99), (20_009, -5), (run.step, 1 / run.step)} <= set(loss)
    assert len(loss) < 500 and loss == sorted(loss)
    assert len(series(run, "val_loss")) == 50


@pytest.mark.parametrize("length", range(100, 108))
def test_the_last_value_is_sent_wherever_the_last_stretch_ends(length):
    run = Run().train(40).train(1, rare=0.0).train(1, rare=9.0)
    for step in range(43, length):
        run.train(1, loss=float(step % 2), **({"rare": 5.0 + step % 3} if step < 80 else {}))
    run.train(1, loss=0.5).end()
    assert series(run, "loss")[-1] == (length, 0.5) and series(run, "rare")[-1] == (79, 6)


def test_a_run_without_steps_is_stamped_with_its_own_time():
    (batch,) = batches(Run().end())
    assert batch.points == [("interventions", 0, 0, EPOCH)]


def test_the_users_metrics_do_not_mix_with_the_counters():
    run = Run().train(5, **{"decisions/nan": 7.0}).decide().end()
    assert series(run, "decisions/nan") == [(4, 0), (5, 1)]
    assert series(run, "decisions/nan_")[-1] == (5, 7)


def test_slow_steps_are_all_kept():
    run = Run()
    for step in range(1, 501):
        run.writer.write(Observation("step", step, EPOCH + step, {"loss": 1.0}))
    assert len(series(run.end(), "loss")) == 500


def test_a_backlog_comes_in_bounded_batches():
    run = Run().train(3000).end()
    assert [step for step, _ in series(run, "loss", thin=False)] == list(range(1, 3001))
    assert max(len(batch.points) for batch in batches(run, thin=False)) < 1000


def test_counters_rise_at_the_step_of_each_intervention():
    run = Run().train(300).decide("oom").decide("oom").train(1).decide(dry_run=True)
    run.train(99).decide("slowdown", intervention=False).train(100).decide().end()
    stairs = series(run, "interventions")
    assert {(299, 0), (300, 2), (499, 2), (500, 3)} <= set(stairs)
    assert all(value == 2 * (step >= 300) + (step >= 500) for step, value in stairs)
    assert series(run, "decisions/slowdown")[:2] == [(399, 0), (400, 1)]


@given(st.lists(st.floats(), min_size=1, max_size=30))
def test_thinning_keeps_the_extremes_and_the_first_fault(values):
    window = Downsampler(thin=True)
    for step, value in enumerate(values):
        window.add(Observation("step", step, 0.0, {"loss": value}))
    steps = [point.step for point in window.take()]
    finite = [value for value in values if math.isfinite(value)]
    faults = [step for step, value in enumerate(values) if not math.isfinite(value)]
    assert len(steps) <= 3 and set(faults[:1]) <= set(steps)
    assert not finite or {min(finite), max(finite)} <= {values[step] for step in steps}


def test_thousands_of_metric_names_are_cut_down_with_one_warning():
    run = Run().train(3, **{f"layer{n}": 1.0 for n in range(5000)}).end()
    found = batches(run)
    names = {point.name for batch in found for point in batch.points}
    assert len(names) == 503 and {"loss", "lr", "layer499"} <= names
    assert sum(batch.too_many_names for batch in found) == 1
    assert len(series(run, "layer4999", thin=False)) == 3


def test_an_observation_for_the_engine_alone_is_not_charted():
    run = Run().train(3)
    run.writer.write(Observation("novel", 9, EPOCH, {"loss": 7.0}))
    assert series(run.end(), "loss")[-1] == (3, 1 / 3)


def test_a_cut_is_drawn_as_an_edge():
    run = Run().train(1000).decide().train(100, lr=0.05).end()
    assert {(1000, 0.1), (1001, 0.05)} <= set(series(run, "lr"))


def test_a_damaged_line_holds_nothing_back():
    run = Run().train(3).end(None)
    with run.journal.open("ab") as file:
        file.write(b"damaged\n")
    run = Run(resume_at=3).train(3).end()
    assert len(series(run, "loss")) == 6
    sent = run.journal.stat().st_size
    assert BatchReader(run.journal, sent, {}, thin=True).summary.status == "finished"
