"""Every run that a release stored replays, and resumes whole with its overrides in force.

A later rules revision may drop pending trials and outcomes, and may decide otherwise from then on.
Weights, optimizer state, overrides, earlier decisions and users' detectors must come through.
"""

import html
import json
import shutil
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import pytest

import autopilot
from autopilot.config.loading import load_config
from tests.compat import jobs
from tests.survival import launch

SAMPLES = Path(__file__).parent / "samples"
TRAINERS = ["lightning", "transformers"]
PLAIN_LOOPS = [name for name in jobs.JOBS if name not in ("sharded", "trackers")]


def each_sample(*names):
    """Runs a test on the named samples of every release that has them."""
    found = sorted(sample for sample in SAMPLES.glob("*/*") if sample.name in names)
    assert {sample.name for sample in found} == set(names)
    return pytest.mark.parametrize("sample", found, ids=lambda s: f"{s.parent.name}-{s.name}")


@pytest.fixture(autouse=True)
def users_detector(isolated_globals):
    autopilot.register(jobs.SampleCounter)


def unpack(sample):
    """Copies a sample here, and returns what the release did when it resumed that sample."""
    shutil.copytree(sample, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text()) if sample.name != "trackers" else None


def assert_resumed_whole(seen, expected, cli):
    assert seen["steps"] == expected["steps"]
    for name in ("lr", "clip_norm"):
        assert seen[name] == pytest.approx(expected[name]), name
    for name in ("resumed_at", "resumed_weights", "most_rows"):
        assert seen.get(name) == expected.get(name), name
    # Equal weights after more updates show that the optimizer's state and the cuts were used.
    assert seen["weights"] == pytest.approx(expected["weights"], abs=1e-5)
    assert [d[:3] for d in seen["decisions"]] == [d[:3] for d in expected["decisions"]]
    assert cli("replay", "run").status == 0


@each_sample(*jobs.JOBS, *TRAINERS)
def test_a_sample_replays_and_reports(sample, cli):
    run = sample / "run"
    replayed = cli("replay", run, "--json")
    result = json.loads(replayed.out)
    assert replayed.status == 0 and result["verified"] and result["status"] == "finished"
    recorded = [line["message"] for line in jobs.journal_lines(run) if line["type"] == "decision"]
    assert recorded and [decision["message"] for decision in result["decisions"]] == recorded
    assert cli("report", run, "-o", "page.html").status == 0
    assert html.escape(result["decisions"][0]["detector"]) in Path("page.html").read_text()


@each_sample(*(name for name in PLAIN_LOOPS if name != "failing_trial"))
def test_a_plain_loop_resumes_whole(sample, cli):
    expected = unpack(sample)["soon"]
    assert_resumed_whole(jobs.JOBS[sample.name].run(expected["steps"]), expected, cli)


@each_sample("failing_trial")
def test_the_cut_of_a_trial_that_is_failing_holds_at_the_resume(sample, cli):
    expected = unpack(sample)["soon"]
    seen = jobs.JOBS["failing_trial"].run(expected["resumed_at"] + 1)
    assert seen["resumed_weights"] == expected["resumed_weights"]
    assert seen["lr"] == [jobs.RATE / 2] and cli("replay", "run").status == 0


@each_sample(*PLAIN_LOOPS)
def test_later_a_temporary_cut_has_ended_and_a_permanent_one_holds(sample, cli):
    expected = unpack(sample)["later"]
    seen = jobs.JOBS[sample.name].run(expected["steps"])
    if sample.name not in ("failing_trial", "policy_trial"):  # a later release may drop a trial
        assert seen["lr"][-1] == pytest.approx(expected["lr"][-1])
    assert cli("replay", "run").status == 0


@each_sample("own_detector")
def test_a_users_detector_keeps_its_state(sample):
    unpack(sample)
    evidence = jobs.JOBS["own_detector"].run(52)["last_evidence"]
    assert evidence.items() >= {"count": 50, "oldest": 21, "odd": 25}.items()


@each_sample(*TRAINERS)
def test_a_trainers_checkpoint_resumes_whole(sample, cli):
    from tests.compat import trainer_jobs

    if sample.name == "transformers" and version("numpy").startswith("1."):
        pytest.skip("the Trainer cannot load its own generator state from NumPy 2")
    expected = unpack(sample)["soon"]
    assert expected["lr"] == [jobs.RATE / 4] * 5
    assert_resumed_whole(trainer_jobs.TRAINERS[sample.name](expected["steps"]), expected, cli)
    assert [line["step"] for line in jobs.journal_lines("run") if line["type"] == "start"] == [
        0,
        40,
    ]


@each_sample("sharded")
def test_a_sharded_checkpoint_resumes_on_two_ranks(sample, cli):
    expected = unpack(sample)["soon"]
    seen = jobs.run_on_two_ranks("sharded", expected["steps"], start_method=launch.START_METHOD)
    assert_resumed_whole(seen, expected, cli)


@each_sample("sharded")
def test_a_sharded_checkpoint_resumes_in_one_process(sample, cli):
    expected = unpack(sample)["soon"] | {"most_rows": 32}
    assert_resumed_whole(jobs.JOBS["sharded"].run(expected["steps"]), expected, cli)


@each_sample("trackers")
def test_tracker_progress_is_kept_so_that_nothing_is_sent_twice(sample, cli):
    unpack(sample)
    progress = Path("run/trackers.json")  # its store's folder was left out of the sample
    progress.write_text(progress.read_text().replace(":///", f":///{Path.cwd()}/"))
    places = json.loads(progress.read_text())["places"]
    synced = cli("sync", "run")
    assert synced.status == 0 and synced.out.count("is up to date") == len(places) == 2
    assert all(place["run_id"] in synced.out for place in places)


def ladders(policies):
    found = defaultdict(list)
    for policy in policies:
        for name in policy["when"]:
            found[name].append(policy | {"when": name})
    return found


@pytest.mark.parametrize("sample", ["finite_spike", "raised_clip"])  # without a clip, and with one
def test_the_use_of_a_default_policy_of_0_1_never_counts_against_another(sample):
    """Stored usage is taken over by any ladder of the same length."""
    released = ladders(
        jobs.journal_lines(SAMPLES / "0.1.0" / sample / "run")[0]["config"]["policies"]
    )
    today = ladders(load_config(None).dump()["policies"])
    alike = [name for name, ladder in released.items() if len(ladder) == len(today[name])]
    assert alike
    for name in alike:
        assert autopilot.Config(policies=released[name]) == autopilot.Config(policies=today[name])
