"""Samples that cannot be read, for a while or for good."""

import io
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from math import inf
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import autopilot
from tests import toy
from tests.loop.loaders import rows
from tests.loop.loaders.rows import Generated, InBatches, Job, Mapped, Rows, bare, piloted

BAD = {77: ("raise", inf)}
SETUPS = {
    "in_process": {},
    "persistent": {"workers": 2, "persistent_workers": True},
    "torchdata_workers": {"kind": StatefulDataLoader, "workers": 2},
}


def in_each_setup(stream):
    """Workers are slow to start, and how a data set is read is no matter to them."""
    cases = [(dataset, options) for dataset in (Rows, stream) for options in SETUPS.values()]
    cases += [(InBatches, {}), (Rows, {"kind": StatefulDataLoader})]
    return pytest.mark.parametrize(("dataset", "options"), cases)


@in_each_setup(Generated)
def test_a_passing_error_keeps_the_bits(dataset, options):
    job = piloted(dataset({77: ("raise", 3)}), 2, **options)
    assert job.equals(bare(dataset(), 2, **options))
    ((kind, indices, action),) = job.found()
    assert (kind, action) == ("passing", "retry") and (dataset is Generated or 77 in indices)
    assert toy.verified(job.pilot) and job.pilot.summary().verdict.level == "good"


def test_a_passing_error_keeps_the_bits_of_a_generator_that_the_data_set_has_of_its_own():
    class Own(Rows):
        def __getitem__(self, index):
            if index in self.faults and rows.happens(index, 2):
                raise OSError
            return rows.X[index] + own.random(), rows.Y[index], index

    own = np.random.default_rng(0)
    job = piloted(Subset(Own(BAD), range(200)))
    own = np.random.default_rng(0)
    assert job.equals(bare(Subset(Own(), range(200))))


@in_each_setup(Mapped)
def test_a_sample_that_keeps_failing_is_left_out_and_named_once(dataset, options):
    job = piloted(dataset(BAD), 2, **options)
    assert sorted(job.seen()) == sorted([*range(77), *range(78, 203)] * 2)
    index = 77 // options.get("workers", 1) if dataset is Mapped else 77
    assert job.found() == [("unreadable", [index], "leave_out")]
    assert "no record 77" in job.pilot.decisions[0].evidence["error"]
    assert toy.verified(job.pilot) and job.pilot.summary().verdict.level == "good"


class Pictures(Rows):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def __getitem__(self, index):
        self.read(index == 77)
        return super().__getitem__(index)


def by_path(is_cut):
    path = Path("cut.png" if is_cut else "whole.png")
    Image.open(io.BytesIO(path.read_bytes())).load()


def by_open_file(is_cut):
    Image.open(Path("cut.png" if is_cut else "whole.png").open("rb")).load()  # noqa: SIM115


def by_name(is_cut):
    with Image.open("cut.png" if is_cut else "whole.png") as picture:
        picture.load()


def one_of_two(is_cut):
    picture, mask = "whole.png", "cut.png" if is_cut else "whole.png"
    for content in (Path(picture).read_bytes(), Path(mask).read_bytes()):
        Image.open(io.BytesIO(content)).load()


@pytest.mark.parametrize("read", [by_path, by_open_file, by_name, one_of_two])
def test_the_file_is_named_where_it_is_certain(read):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (16, 16), np.uint8)).save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:150])
    (decision,) = piloted(Pictures(read)).pilot.decisions
    named = [name for name in ("cut.png", "whole.png") if name in decision.message]
    assert named == ([] if read is one_of_two else ["cut.png"])


def test_the_verdict_names_each_sample():
    job = piloted(Rows({177: ("raise", inf), 855: ("raise", inf)}, size=1000), batch_size=64)
    happened = " ".join(job.pilot.summary().verdict.happened)
    assert "no record 177" in happened and "no record 855" in happened


@pytest.mark.parametrize(
    ("size", "options"),
    [(203, {"drop_last": True}), (208, {}), (101, {"batch_size": 1}), (101, {"batch_size": 2})],
)
def test_another_sample_stands_in_where_the_loop_may_need_a_full_batch(size, options):
    faults = {0: ("raise", inf)}
    job = piloted(Rows(faults, size), shuffle=False, **options)
    whole = bare(Rows(size=size), shuffle=False, **options)
    assert list(map(len, job.batches)) == list(map(len, whole.batches))
    assert 0 not in job.seen()


def test_a_sample_of_another_shape_is_left_out():
    job = piloted(Rows({77: ("short", inf)}))
    assert job.found() == [("unreadable", [77], "leave_out")]


def test_a_collate_function_that_fails_on_most_samples_raises_at_once():
    job = Job()
    faults = dict.fromkeys(range(0, 1000, 2), ("short", inf))
    with pytest.raises(RuntimeError, match="equal size"):
        job.train(rows.loader_of(Rows(faults, 1000), shuffle=False))
    assert [action for *_, action in job.found()] == ["alert"]


def test_a_subsets_sample_is_also_named_by_its_index_in_the_whole():
    job = piloted(Subset(Rows(BAD), range(70, 200)))
    evidence = job.pilot.decisions[0].evidence
    assert (evidence["indices"], evidence["in_whole"]) == ([7], 77)


def test_folds_of_one_size_have_their_own_bad_samples():
    job, whole = Job(), Rows({7: ("raise", inf), 207: ("raise", inf)}, 400)
    folds = [Subset(whole, list(range(start, start + 200))) for start in (0, 200, 0)]
    with job.wrap() as pilot:
        for fold in folds:
            job.train(rows.loader_of(fold), wrapped=False)
        assert len(pilot.updates.controller.engine.left_out) == 2
    assert [decision.evidence["in_whole"] for decision in job.pilot.decisions] == [7, 207]
    assert toy.verified(job.pilot)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Rows, Mapped])
def test_past_one_percent_the_original_error_is_raised(dataset, workers):
    job, faults = Job(), dict.fromkeys(range(20, 1000, 20), ("raise", inf))
    order = {"shuffle": False} if dataset is Rows else {}
    with pytest.raises(OSError, match="no record 220"):
        job.train(rows.loader_of(dataset(faults, 1000), workers=workers, **order))
    assert [action for *_, action in job.found()] == ["leave_out"] * 10 + ["alert"]
    assert toy.verified(job.pilot)


@pytest.mark.parametrize("sampler", [SubsetRandomSampler, list])
def test_the_limit_is_a_share_of_what_is_sampled(sampler):
    job, dataset = Job(), Rows(dict.fromkeys([20, 40, 60], ("raise", inf)), 1000)
    with pytest.raises(OSError, match="no record"):
        job.train(rows.loader_of(dataset, sampler=sampler(range(200))))
    assert [action for *_, action in job.found()] == ["leave_out"] * 2 + ["alert"]


def test_a_short_stream_is_held_to_the_limit_once_its_length_is_known():
    job = Job()
    with pytest.raises(OSError, match="no record 60"):
        job.train(rows.loader_of(Mapped(dict.fromkeys([20, 40, 60], ("raise", inf)), 250)), 2)
    assert [action for *_, action in job.found()] == ["leave_out"] * 3 + ["alert"]


def test_a_generator_that_cannot_get_past_a_sample_raises_and_does_not_end_the_pass():
    job = Job()
    with pytest.raises(OSError, match="no record 77"):
        job.train(rows.loader_of(Generated(BAD)))
    assert job.found() == [("unreadable", [77], "alert")]


def test_a_stream_that_does_not_repeat_is_not_skipped_through():
    class Live(Generated):
        def indices(self):
            return source

    source = iter(range(203))
    with pytest.raises(OSError, match="no record 77"):
        piloted(Live({77: ("raise", 1)}))
    assert next(source) < 80


def test_a_live_stream_that_only_begins_the_same_way_does_not_go_on_past_a_gap():
    class Greeting(Generated):
        def indices(self):
            return chain([0], source)

    job, source = Job(), iter(range(1, 203))
    with pytest.raises(OSError, match="no record 77"):
        job.train(rows.loader_of(Greeting({77: ("raise", 1)})))
    assert job.seen() == list(range(64))


@pytest.mark.parametrize("stream", [Generated, rows.Resumable])
def test_a_stream_whose_start_was_not_seen_loses_nothing(stream):
    job = Job()
    batches = iter(rows.loader_of(stream({77: ("raise", 1)})))
    job.update(next(batches))
    assert job.train(batches).seen() == list(range(203))


def test_each_sample_that_a_retry_costs_is_counted():
    class Hasty(rows.Resumable):
        def __iter__(self):
            for index in self.indices()[self.done :]:
                self.done += 1
                yield self.rows[index]

    job = piloted(Hasty(dict.fromkeys([77, 78, 79], ("raise", 1)), 1000), batch_size=100)
    assert job.found() == [("unreadable", [index], "leave_out") for index in (77, 78, 79)]
    assert len(job.seen()) == 997


class Noisy(Generated):
    """It starts over with other samples, whatever its state."""

    def __init__(self, state):
        super().__init__(BAD)
        self.state, self.own, self.opened = state, np.random.default_rng(0), 0

    def __iter__(self):
        self.done, self.opened = 0, self.opened + 1
        return (self.take() for _ in self.indices())

    def take(self):
        x, *rest = self.rows[self.done]
        self.done += 1
        return x + self.own.random(), *rest

    def state_dict(self):
        return {name: getattr(self, name) for name in self.state}


class NoisyIterator(Noisy):
    __next__ = Noisy.take

    def __iter__(self):
        self.done = 0
        return self


@pytest.mark.parametrize(
    ("stream", "state"), [(Noisy, []), (Noisy, ["done"]), (Noisy, ["opened"]), (NoisyIterator, [])]
)
def test_a_stream_that_starts_over_with_other_samples_raises(stream, state):
    job = Job()
    with pytest.raises(OSError, match="no record 77"):
        job.train(rows.loader_of(stream(state)))
    assert job.seen() == list(range(64))


def test_a_stream_that_keeps_its_place_goes_on():
    job = piloted(rows.Resumable({77: ("raise", 1), 150: ("raise", 1)}))
    assert job.seen() == list(range(203))


def test_an_outage_is_waited_for_and_costs_no_sample():
    class Remote(Rows):
        def __getitem__(self, index):
            if index in self.faults and rows.happens("begins", 1):
                Path("down").touch()
            if Path("down").exists() and rows.happens("lasts", 12):
                raise ConnectionError
            return Rows()[index]

    job = piloted(Remote(BAD), shuffle=False)
    assert job.equals(bare(Rows(), shuffle=False))


def validate(job, loader, style):
    if style == "eval":
        job.model.eval()
    with torch.set_grad_enabled(style != "no_grad"):
        for x, *_ in loader:
            with torch.no_grad():
                job.model(x)


@pytest.mark.parametrize("style", ["eval", "no_grad", "neither"])
@pytest.mark.parametrize(("index", "trained"), [(0, True), (77, True), (77, False)])
def test_a_validation_sample_is_retried_and_named_but_never_dropped(style, index, trained):
    job = Job()
    with job.wrap():
        for batch in rows.loader_of(Rows()) if trained else ():
            job.update(batch)
        validate(job, DataLoader(Rows({100: ("raise", 2)}), 16), style)
        with pytest.raises(OSError):
            validate(job, DataLoader(Rows({index: ("raise", inf)}), 16), style)
    assert job.found() == [("passing", [100], "retry"), ("unreadable", [index], "alert")]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_script_that_catches_the_error_at_its_fetch_gets_it(workers):
    job, caught = Job(), 0
    loader = rows.loader_of(Rows(BAD), workers=workers)
    with job.wrap():
        for _ in range(2):
            batches = iter(loader)
            for _ in range(len(loader)):
                try:
                    batch = next(batches)
                except IOError:  # noqa: UP024
                    caught += 1
                    continue
                job.update(batch)
    assert caught == 2 and job.found() == [("unreadable", [77], "alert")]


def test_a_handler_of_other_errors_or_of_the_whole_loop_does_not_count():
    job = Job()
    batches = iter(rows.loader_of(Rows(BAD)))
    with job.wrap():
        try:
            while True:
                try:
                    job.update(next(batches))
                except StopIteration:
                    break
                except OSError:
                    raise
        except OSError:
            pytest.fail("the rest of the pass is lost")
    assert job.found() == [("unreadable", [77], "leave_out")]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("place", [3, 150])
def test_an_iterator_with_workers_that_is_older_than_the_run(shuffle, place):
    index = bare(Rows(), shuffle=shuffle).seen()[place]
    job = Job()
    job.train(iter(rows.loader_of(Rows({index: ("raise", inf)}), workers=2, shuffle=shuffle)))
    assert job.found() == [("unreadable", [index], "leave_out")]
    assert sorted([*job.seen(), index]) == list(range(203))


def test_an_iterator_that_outlives_the_run_raises_as_it_would_have():
    job = Job()
    with job.wrap():
        batches = iter(rows.loader_of(Rows({20: ("raise", inf)}), workers=1, shuffle=False))
        job.update(next(batches))
    with pytest.raises(OSError, match="no record 20"):
        next(batches)
    assert len(list(batches)) == 11


@pytest.mark.parametrize(
    "config",
    [{"dry_run": True}, {"policies": [{"when": "data_error", "do": "alert"}]}, {"defaults": False}],
)
def test_a_run_that_may_not_act_reads_once_and_raises(config):
    with pytest.raises(OSError, match="no record 77"):
        piloted(Rows({77: ("raise", 1)}), config=config)
    assert Path("count-77").read_text() == "."


def test_without_retries_a_sample_is_left_out_at_its_first_error():
    job = piloted(Rows(BAD), config={"detectors": {"data_error": {"retries": 0}}})
    assert job.found() == [("unreadable", [77], "leave_out")]
    assert Path("count-77").read_text() == "."


def test_a_policy_can_allow_more():
    policy = {"when": "data_error", "if": {"share": {"below": 0.5}}, "do": "leave_out"}
    faults = dict.fromkeys(range(0, 203, 20), ("raise", inf))
    assert len(piloted(Rows(faults), config={"policies": [policy]}).found()) == 11


def test_a_loader_that_another_thread_reads():
    job, batches = Job(), iter(rows.loader_of(Rows(BAD)))
    with job.wrap(), ThreadPoolExecutor(1) as thread:
        while batch := thread.submit(next, batches, None).result():
            job.update(batch)
    assert job.found() == [("unreadable", [77], "leave_out")] and toy.verified(job.pilot)


# The sample behind a NaN.


def skips(job):
    return sum(decision.detector == "nan" for decision in job.pilot.decisions)


@pytest.mark.parametrize(
    ("dataset", "workers"), [(Rows, 0), (Rows, 1), (InBatches, 0), (Generated, 0), (Generated, 2)]
)
def test_a_sample_that_is_not_finite_costs_its_batch_once(dataset, workers):
    job = piloted(dataset({77: ("nan", inf)}), 3, workers=workers)
    index = 77 // (workers or 1) if dataset is Generated else 77
    assert job.found() == [("not_finite", [index], "leave_out")] and skips(job) == 1
    assert sorted(job.seen()) == sorted([*range(77), *range(78, 203)] * 3 + [77])
    assert toy.verified(job.pilot)


def test_a_sample_that_is_finite_again_comes_back():
    assert piloted(Rows({77: ("nan", 1)}), 2).seen().count(77) == 2


def test_a_finite_sample_is_found_as_the_one_that_the_nan_batches_share():
    job = piloted(Rows({77: ("zero", inf)}), 8, batch_size=4)
    assert job.found() == [("causes_nan", [77], "leave_out")] and skips(job) < 6


@pytest.mark.parametrize("options", [{}, {"workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("dataset", [Rows, Mapped])
@pytest.mark.parametrize(("bad", "with_grad"), [(77, False), (77, True), (3, True)])
def test_an_evaluation_on_the_training_loader_gets_the_nan_samples(
    dataset, options, bad, with_grad
):
    job = Job()
    loader = rows.loader_of(dataset({bad: ("nan", inf)}), shuffle=False, **options)

    def seen(training):
        job.model.train(training)
        with torch.set_grad_enabled(with_grad):  # its `no_grad()` may be inside the loop
            return [index for *_, indices in loader for index in indices.tolist()]

    with job.wrap():
        for _ in range(3):
            job.model.train()
            for batch in loader:
                job.update(batch)
            assert seen(training=False) == [*range(203)]
        assert not toy.warnings(job.pilot)
        assert bad not in seen(training=True)  # as when BatchNorm's statistics are renewed
    assert skips(job) == 1 and job.seen().count(bad) == 1 and len(toy.warnings(job.pilot)) == 1


@pytest.mark.parametrize("mode_in_body", [False, True])
def test_a_loop_that_fetches_in_eval_mode_still_trains_without_the_nan_sample(mode_in_body):
    job, loader = Job(), rows.loader_of(Rows({77: ("nan", inf)}), shuffle=False)
    with job.wrap():
        for _ in range(3):
            job.model.eval()
            for batch in loader:
                job.model.train(mode_in_body)
                job.update(batch)
            job.model.eval()
            assert sum(len(indices) for *_, indices in loader) == 203
    assert skips(job) == 1 and job.seen().count(77) == 1 and not toy.warnings(job.pilot)


@pytest.mark.parametrize("style", ["eval", "no_grad", "neither"])
def test_an_evaluation_on_the_training_loader_warns_of_an_unreadable_sample(style):
    job, loader = Job(), rows.loader_of(Rows(BAD))
    with job.wrap():
        for batch in loader:
            job.update(batch)
        assert not toy.warnings(job.pilot)
        validate(job, loader, style)
    assert len(toy.warnings(job.pilot)) == 1


def prefetched(loader):
    batches = iter(loader)
    ahead = next(batches)
    for following in batches:
        yield ahead
        ahead = following
    yield ahead


class Weighted(Rows):
    """Each sample also has a number, which is NaN for those that are `missing`."""

    def __init__(self, faults, missing):
        super().__init__(faults)
        self.missing = missing

    def __getitem__(self, index):
        return *super().__getitem__(index), torch.tensor(np.nan if index in self.missing else 1.0)


@pytest.mark.parametrize("feed", [iter, prefetched])
@pytest.mark.parametrize("missing", [range(0, 203, 10), [50], [70], [70, 150]])
@pytest.mark.parametrize("fault", [{77: ("zero", 1)}, {3: ("zero", 1)}])
def test_labels_that_are_nan_and_masked_are_not_blamed_for_another_nan(feed, missing, fault):
    job, loader = Job(), rows.loader_of(Weighted(fault, missing), shuffle=False)
    job.train(batch[:3] for _ in range(2) for batch in feed(loader))
    assert skips(job) == 1 and not job.found() and job.seen() == [*range(203)] * 2


def test_of_two_nans_in_a_batch_only_the_one_that_reaches_the_output_is_blamed():
    job, loader = Job(), rows.loader_of(Weighted({77: ("nan", inf)}, [70]), shuffle=False)
    job.train(batch[:3] for _ in range(2) for batch in loader)
    assert job.found() == [("not_finite", [77], "leave_out")] and skips(job) == 1


def test_labels_that_are_nan_and_not_masked_are_left_out_once_one_has_failed_twice():
    job, loader = Job(), rows.loader_of(Weighted({}, [40, 150]), shuffle=False)
    with job.wrap():
        for x, _, _, target in (batch for _ in range(3) for batch in loader):
            job.optimizer.zero_grad()
            (job.model(x)[:, 0] - target).square().mean().backward()
            job.optimizer.step()
    assert job.found() == [("not_finite", [index], "leave_out") for index in (40, 150)]
    assert skips(job) == 3 and toy.verified(job.pilot)


def test_a_sample_is_named_in_a_loop_that_prefetches():
    job = Job().train(prefetched(rows.loader_of(Rows({77: ("nan", inf)}), shuffle=False)))
    assert job.found() == [("not_finite", [77], "leave_out")]


def test_nans_that_come_at_random_blame_no_sample():
    def collate(samples):
        x, y, indices = default_collate(samples)
        return x * 0 if chance.random() < 0.1 else x, y, indices

    chance = np.random.default_rng(0)
    job = piloted(Rows(), 20, collate_fn=collate, batch_size=32)
    assert skips(job) > 5 and not job.found()


def test_a_resumed_run_still_leaves_it_out_and_ends_with_the_same_bits():
    def train(folder, until):
        job = Job()
        config = toy.QUIET | {"checkpoint": {"every_steps": 4}}
        loader = rows.loader_of(Rows({85: ("nan", inf)}), workers=1, shuffle=False)
        job.pilot = autopilot.wrap(
            job.model, job.optimizer, config=config, run_dir=folder, resume=True
        )
        with job.pilot as pilot:
            for _ in range(pilot.epoch, 2):
                for batch in pilot.batches(loader):
                    job.update(batch)
                    if pilot.steps == until:
                        return job
        return job

    train("resumed", 9)
    resumed, whole = train("resumed", None), train("whole", None)
    assert 85 not in resumed.seen() and skips(resumed) == 1
    assert toy.same(toy.weights(resumed.model), toy.weights(whole.model))


def test_the_batch_in_hand_is_known_after_the_close():
    job = Job()
    with job.wrap() as pilot:
        data = pilot.updates.data
        for batch in rows.loader_of(Rows(), batch_size=2, shuffle=False):
            job.update(batch)
            if pilot.steps == 3:
                break
    assert data.last_batch == {"samples": [4, 5], "shapes": [[2, 8], [2], [2]]}


@pytest.mark.parametrize("dataset", [Rows, InBatches])
def test_a_nan_sample_stays_out_of_a_batch_that_has_an_unreadable_one(dataset):
    job = piloted(dataset({77: ("raise", inf), 78: ("nan", inf)}, size=400), 3, shuffle=False)
    assert job.seen().count(78) == 1
