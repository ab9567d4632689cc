"""Unedited training code under the real command. All scenes share one process, to save time."""

import contextlib
import math
import re

import pytest
import torch

from autopilot import journal
from autopilot.journal.verify import replay
from tests.integrations.script import scenes
from tests.integrations.script.launch import RUN, journals, python
from tests.trackers.support import OfflineRun, curve, new_store

SCENES = (
    "by_hand rounds forked pool dropped inherited prefetched healthy faults "
    "short_of_memory probabilities gan "
    "two_optimizers own_pilot unserved phases trackers accelerate lightning hugging_face last"
)


class Scene:
    def __init__(self, folder, stderr):
        self.folder, self.stderr = folder, stderr
        self.result = torch.load(folder / "result.pt")
        self.runs = journals(folder)
        self.notices = [line for line in stderr.splitlines() if "unprotected" in line]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    new_store(folder / "theirs.db")
    done = python(*RUN, scenes.__file__, *SCENES.split(), cwd=folder)
    assert done.returncode == 3, done.stderr
    assert "the script goes on" not in done.stderr and "nothing was protected" not in done.stderr
    _, *parts = re.split(r"\n== (\w+)\n", done.stderr)
    said = dict(zip(parts[::2], parts[1::2], strict=True))
    return {name: Scene(folder / name, stderr) for name, stderr in said.items()}


def same_bits(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def actions(run):
    return [decision.actions[0] for decision in run.decisions if decision.intervention]


def test_a_first_batch_that_does_not_fit_is_served_before_any_run_is_open(played):
    scene = played["short_of_memory"]
    roomy = scenes.short_of_memory(rows=math.inf)
    torch.testing.assert_close(scene.result["weights"], roomy["weights"])
    assert [actions(run) for run in scene.runs] == [["halve_batch"], ["halve_batch"] * 2]
    assert all(replay(journal.read(run.folder)).verified for run in scene.runs)


def test_a_healthy_run_keeps_its_bits_and_is_seen_from_its_first_update(played):
    scene, bare = played["healthy"], scenes.play(scenes.healthy, "bare")
    assert same_bits(scene.result["weights"], bare["weights"])
    assert scene.result["draws"] == bare["draws"]
    (run,) = scene.runs  # none for the optimizer that never stepped
    setup = run.start.setup
    assert [setup[key] for key in ("model", "optimizer", "scheduler", "scaler")] == (
        ["Sequential", "AdamW", "SequentialLR", True]
    )
    assert [step["loss"] for step in run.steps] == pytest.approx(bare["losses"], rel=1e-5)
    assert [step["grad_norm"] for step in run.steps] == pytest.approx(bare["norms"], rel=1e-5)
    assert not run.decisions and run.end.status == "finished"
    assert replay(journal.read(run.folder)).verified
    assert not (scene.folder / "mlflow.db").exists()


def test_a_nan_is_survived_in_the_first_batch_and_in_the_weights(played):
    scene = played["faults"]
    (run,) = scene.runs
    assert scene.result < 0.05
    assert actions(run) == ["skip_step", "rollback"] and run.decisions[0].step == 1
    assert run.start.setup["model"] == "Sequential" and not run.start.setup["scaler"]


def test_a_loss_that_raises_on_a_nan_does_not_end_the_script(played):
    (accuracy, same, error), (run,) = played["probabilities"].result, played["probabilities"].runs
    assert accuracy > 0.9 and actions(run) == ["skip_step", "rollback"]
    assert same == pytest.approx([math.log(2)] * 2) and "between 0 and 1" in error


def test_each_network_of_a_gan_gets_a_run_with_its_own_loss(played):
    scene, bare = played["gan"], scenes.play(scenes.gan, "bare")
    assert same_bits(scene.result["weights"], bare["weights"])
    for run, losses in zip(scene.runs, zip(*bare["losses"], strict=True), strict=True):
        assert [step["loss"] for step in run.steps] == pytest.approx(losses, rel=1e-5)
        assert not run.decisions


def test_two_optimizers_of_one_model_are_rolled_back_together(played):
    scene = played["two_optimizers"]
    assert scene.result < 0.05
    assert [action for run in scene.runs for action in actions(run)] == ["rollback"]


def test_a_run_ends_as_its_process_did(played):
    (worker,), (last,) = played["forked"].runs, played["last"].runs
    assert (played["forked"].result, worker.end.status) == (1, "failed")
    assert "in the worker" in worker.end.message and len(worker.steps) == 5
    assert (last.end.status, last.end.message) == ("failed", "SystemExit: 3")


def test_a_workers_runs_are_whole_however_it_ends(played):
    runs = [*played["pool"].runs, *played["dropped"].runs]
    assert [(len(run.steps), run.end.status) for run in runs] == [
        (7, "failed"),
        (7, "finished"),
        (7, "finished"),
    ]


def test_a_forked_child_adds_nothing_to_its_parents_run(played):
    (parent,) = played["inherited"].runs
    assert (len(parent.steps), parent.decisions) == (10, [])
    assert replay(journal.read(parent.folder)).verified
    assert len(played["inherited"].notices) == 1


def test_a_prefetching_thread_draws_what_it_would_have(played):
    assert played["prefetched"].result is True


def test_a_scripts_own_pilot_is_left_alone_or_takes_over(played):
    scene = played["own_pilot"]
    assert [len(run.steps) for run in scene.runs] == [10, 3, 10] and not scene.notices


def test_what_cannot_be_served_trains_on_with_one_line_each(played):
    scene = played["unserved"]
    assert scene.result[0] == 0.875 and scene.result[1] < 1e-6 and not scene.runs
    no_module, closure = scene.notices
    assert "belong to no torch.nn.Module" in no_module and "LBFGS needs a closure" in closure
    (line,) = played["by_hand"].notices
    assert "100 backward passes with no torch.optim.Optimizer" in line


def test_an_earlier_phase_ends_and_a_dropped_model_is_freed(played):
    scene = played["phases"]
    first, second = scene.runs
    assert (len(first.steps), len(second.steps)) == (100, 400) and scene.result is True
    assert not first.decisions and first.start.setup["model"] == "Sequential"


def test_short_lived_optimizers_do_not_each_get_a_run(played):
    scene = played["rounds"]
    assert [len(run.steps) for run in scene.runs] == [2] * 8 + [11]
    (line,) = scene.notices
    assert "until its update 100" in line


def test_overfitting_only_alerts_and_the_best_weights_are_kept(played):
    result, (run,) = played["trackers"].result, played["trackers"].runs
    seen = {step: metrics["val_loss"] for step, metrics in run.validations if "val_loss" in metrics}
    assert seen.items() <= result["logged"].items()  # but for a value that merely repeats
    assert set(seen.values()) == set(result["logged"].values())
    assert (20, {"val/mae": 0.2}) in run.validations
    assert len(run.steps) == 300 and all(step["loss"] != 123 for step in run.steps)
    assert [d.actions for d in run.decisions if d.detector == "overfitting"] == [["alert"]]
    best = scenes.network()
    best.load_state_dict(torch.load(run.folder / "best.pt"))
    assert (
        scenes.mse_loss(best(result["x"]), result["y"]).item()
        == min(seen.values())
        < seen[max(seen)]
    )


def test_tracker_runs_that_open_later_get_the_whole_run(played):
    import mlflow

    scene = played["trackers"]
    client = mlflow.MlflowClient(f"sqlite:///{scene.folder.parent}/theirs.db")
    (run,) = client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )
    assert run.info.run_id == scene.result["run_id"] and run.info.status == "FINISHED"
    steps = [step for step, _ in curve(client, run.info.run_id, "autopilot/loss")]
    assert (steps[0], steps[-1]) == (1, 300)
    with contextlib.chdir(scene.folder):
        offline = OfflineRun(scene.result["wandb_id"])
    assert max(row.get("autopilot/step", 0) for row in offline.history) == 300
    assert offline.summary["autopilot/status"] == "finished"


def test_lightning_gets_the_callback_unless_it_has_one(played):
    scene = played["lightning"]
    launched, own = scene.runs
    assert scene.result[0] < 0.05 and scene.result[1] and not scene.notices
    assert actions(launched) == ["rollback"] and len(launched.validations) == 3
    assert (launched.folder / "best.pt").exists()
    assert own.folder.name == "own" and len(own.steps) == 5


def test_the_trainer_and_accelerate_are_rescued(played):
    for name in ("hugging_face", "accelerate"):
        (run,) = played[name].runs
        assert played[name].result < 0.05 and actions(run) == ["rollback"], name
        assert len(run.steps) == 150 and run.start.setup["scheduler"]
    assert len(played["hugging_face"].runs[0].validations) == 3
