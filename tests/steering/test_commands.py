"""What each command does to a run. The sender is a thread, so that a test can pick the step."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import autopilot
from autopilot import journal, steering
from autopilot.journal.verify import replay
from autopilot.steering import parse_actions, parse_policies
from tests import toy
from tests.engine.synthetic import engine_for
from tests.survival import launch

UNTIMED = {"slowdown": {"min_seconds": 1e9}}  # else a busy machine adds an alert


class Run:
    def __init__(self, lr=0.01, resume=False, **config):
        self.model = toy.network()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr)
        config = toy.QUIET | {"detectors": UNTIMED} | config
        self.pilot = autopilot.wrap(
            self.model, self.optimizer, config=config, run_dir="run", resume=resume
        )

    def train(self, steps, before=None):
        first = self.pilot.steps + 1
        toy.train(self.pilot, self.model, self.optimizer, steps, before=before, first=first)

    def steer(self, *words, trial=None, policies=None):
        """Trains one step, at which the command is taken, and returns the answer."""
        if policies is None:
            command = parse_actions(words, trial)
        else:
            Path("new.yaml").write_text(json.dumps({"detectors": UNTIMED} | policies))
            command, _ = parse_policies(Path("new.yaml"))
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(steering.send, Path("run"), command, launch.DEADLINE)
            self.take_request()
            return answer.result()

    def take_request(self):
        launch.wait_until(lambda: any(Path("run/steering").glob("*.request")))
        self.pilot._run.monitor.poll()
        self.train(1)

    def close(self):
        self.pilot.close()
        return launch.verified("run")


def test_the_rate_and_the_clip_change_from_the_next_update():
    run = Run(clip_norm=2.0)
    run.train(9)
    answer = run.steer("scale_lr: 0.5", "scale_clip_norm: 0.25")
    assert answer.step == 10 and "from 0.01 to 0.005" in answer.message
    run.train(70)
    assert run.close() == [(10, "operator", ["scale_lr", "scale_clip_norm"])]
    lr, clip = toy.logged(run.pilot, "lr"), toy.logged(run.pilot, "clip_norm")
    assert (lr[10], clip[10], lr[11], clip[11], lr[80]) == (0.01, 2.0, 0.005, 0.5, 0.005)


def test_a_rollback_restores_the_snapshots_weights():
    run = Run(snapshots={"every_steps": 20, "trust_after": 5})
    run.train(20)
    kept = toy.weights(run.model)
    run.train(14)
    assert run.steer("rollback").message == "rolled back to step 20"
    assert toy.same(toy.weights(run.model), kept)
    run.close()


def test_a_rollback_to_restored_best_weights_is_verified():
    run = Run()
    run.train(5)
    run.pilot.observe(val_loss=0.5)
    best = toy.weights(run.model)
    run.train(4)
    run.steer("restore_best")
    run.train(2, toy.poison(run.model, 12))
    assert run.pilot.decisions[-1].restored_step == 9 and toy.same(toy.weights(run.model), best)
    run.close()


def test_policies_that_roll_back_are_refused_by_a_run_without_snapshots():
    run = Run(defaults=False)
    answer = run.steer(policies={"defaults": False, "policies": {"when": "nan", "do": "rollback"}})
    assert not answer.applied and "need snapshots" in answer.message
    run.close()


@pytest.mark.parametrize(("preset", "stops"), [("bold", True), (True, False)])
def test_new_policies_bring_their_preset(preset, stops):
    run = Run()
    run.steer(policies={"defaults": preset})
    for val_loss in [2.0, 1.0, 0.5, *torch.linspace(0.6, 3, 12).tolist()]:
        if not run.pilot.should_stop:
            run.train(10)
            run.pilot.observe(val_loss=val_loss)
    assert run.pilot.should_stop == stops
    assert "overfitting" in [detector for _, detector, _ in run.close()]


def test_a_checkpoint_is_written_and_changes_no_weight():
    run, twin = Run(), toy.network()
    run.train(5)
    run.steer("checkpoint")
    run.train(2)
    run.close()
    toy.train(None, twin, torch.optim.Adam(twin.parameters(), 0.01), 8)
    assert 6 in launch.checkpoints("run") and toy.same(toy.weights(run.model), toy.weights(twin))


@pytest.mark.parametrize("factor", [100, 1e30])
def test_a_trial_that_makes_the_run_worse_is_undone_with_its_weights(factor):
    run = Run()
    run.train(149)
    before = toy.weights(run.model)
    run.steer(f"scale_lr: {factor}", trial=30)
    while run.pilot.decisions[0].outcome is None:
        run.train(1)
    assert run.pilot.decisions[0].outcome == "worse" and run.pilot.steps <= 180
    assert toy.same(toy.weights(run.model), before)
    run.train(1)
    run.close()
    assert toy.logged(run.pilot, "lr")[run.pilot.steps] == 0.01


def test_a_trial_that_does_no_harm_stays():
    run = Run()
    run.train(300)
    run.steer("scale_lr: 0.9", trial=30)
    run.train(40)
    run.close()
    assert run.pilot.decisions[0].outcome in ("no_effect", "recovered")
    assert toy.logged(run.pilot, "lr")[340] == pytest.approx(0.009)


def test_a_later_command_is_not_taken_back_with_an_earlier_trial():
    run = Run()
    run.train(60)
    run.steer("scale_lr: 2", trial=20)
    run.steer("scale_lr: 0.25")
    run.train(40)
    run.close()
    assert "can no longer be undone" in run.pilot.decisions[1].message
    assert toy.logged(run.pilot, "lr")[100] == 0.005


CUT_AT_NAN = {"policies": [{"when": "nan", "do": ["skip_step", {"scale_lr": 0.5}]}]}


@pytest.mark.parametrize(
    ("edited", "actions"), [({}, ["skip_step", "scale_lr"]), ({"renew_after": 99}, ["skip_step"])]
)
def test_new_policies_hold_after_a_resume_until_the_user_edits_their_own(edited, actions):
    run = Run(resume=True)
    run.train(30)
    assert run.steer(policies=CUT_AT_NAN).applied
    run.train(10, toy.bad_batches(35))
    run.close()
    run = Run(resume=True, **edited)
    run.train(10, toy.bad_batches(45))
    assert run.close() == [
        (31, "operator", ["load_policies"]),
        (35, "nan", ["skip_step", "scale_lr"]),
        (45, "nan", actions),
    ]


@pytest.mark.parametrize(
    ("config", "command", "cause"),
    [
        ({}, "scale_clip_norm: 2", "no clip_norm to scale"),
        ({}, "reset_scaler", "no GradScaler"),
        ({}, "restore_best", "no best weights"),
        ({"dry_run": True}, "stop", "dry run"),
        ({}, {"policies": [{"when": "nan", "do": {"scale_clip_norm": 2}}]}, "no clip_norm"),
        ({}, {"detectors": {"hang": {"seconds": 5}}}, "hang cannot be switched on or tuned"),
    ],
)
def test_what_a_run_cannot_do_is_refused_and_changes_nothing(config, command, cause):
    run = Run(**config)
    run.train(3)
    answer = run.steer(command) if isinstance(command, str) else run.steer(policies=command)
    assert not answer.applied and cause in answer.message
    assert run.close() == []


@pytest.mark.parametrize(
    "content", [b"", b"[1]", b"\xff", b'{"actions": ["fly"]}', b"[" * 10**5], ids=range(5)
)
def test_a_damaged_request_does_not_harm_the_run(content):
    run = Run()
    Path("run/steering/1-abc.request").write_bytes(content)
    run.take_request()
    assert json.loads(Path("run/steering/abc.answer").read_text())["applied"] is False
    assert run.close() == [] and toy.warnings(run.pilot) == []


def test_a_journal_whose_command_was_changed_does_not_verify():
    run = Run()
    run.steer("scale_lr: 0.5")
    run.train(3)
    run.close()
    records = list(journal.read("run"))
    next(r for r in records if "steer" in getattr(r, "facts", ())).facts["steer"]["actions"] = [
        "stop"
    ]
    assert not replay(records).verified


class Explode(autopilot.Action):
    name = "explode"


def test_a_tag_on_the_mlflow_run_takes_built_in_actions_only(monkeypatch):
    import mlflow

    from autopilot.engine.registry import ACTIONS

    monkeypatch.setitem(ACTIONS, "explode", Explode)
    monkeypatch.setattr(steering, "_TAG_POLL_SECONDS", 0.1)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uri = Path("mlruns").absolute().as_uri()
    client = mlflow.MlflowClient(uri)
    experiment = client.create_experiment("steered")
    run = Run(tracker={"mlflow": {"uri": uri, "experiment": "steered", "steer": True}})
    run.train(3)
    launch.wait_until(run.pilot.updates.recorder.mlflow_run)
    [run_id] = [found.info.run_id for found in client.search_runs([experiment])]

    def answer():
        return client.get_run(run_id).data.tags.get("autopilot.steer.answer")

    client.set_tag(run_id, "autopilot.steer", "explode")
    launch.wait_until(answer)
    assert answer() == "explode: refused: a tag can name only built-in actions"
    client.set_tag(run_id, "autopilot.steer", "stop")
    run.take_request()
    assert run.pilot.should_stop and run.close() == [(4, "operator", ["stop"])]
    assert answer() == "stop: at step 4 stopped the run"
    tags = client.get_run(run_id).data.tags
    assert "autopilot.steer" not in tags and "operator" in tags["mlflow.note.content"]


def test_an_operators_policies_outlast_an_upgrade_that_changes_the_defaults():
    run = Run()
    run.steer(policies={"renew_after": 500})
    state = run.pilot.state_dict()["engine"]
    run.close()
    state["rules"] -= 1
    state["operator_policies"]["replaces"] = "the earlier defaults"
    engine = engine_for()
    engine.load_state_dict(state)
    assert engine.config.renew_after == 500


def test_a_command_whose_sender_has_gone_does_nothing_after_its_deadline():
    run = Run()
    request = Path("run/steering/1-abc@2.request")
    request.write_text(parse_actions(["stop"]).model_dump_json())
    os.utime(request, (request.stat().st_mtime - 3,) * 2)
    run.take_request()
    assert not run.pilot.should_stop and run.close() == []


@pytest.mark.parametrize("taken", [False, True])
def test_a_sender_gets_an_answer_when_the_run_resumes_between_two_of_its_looks(taken):
    Path("run").mkdir()
    before = steering.Mailbox(Path("run"))
    with ThreadPoolExecutor() as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(steering, "is_live", lambda folder: True)
        answer = pool.submit(steering.send, Path("run"), parse_actions(["stop"]), launch.DEADLINE)
        launch.wait_until(before.has_requests)
        if taken:
            before.take()
        after = steering.Mailbox(Path("run"))
        assert not answer.result().applied and after.take() is None


def test_a_subfolder_does_not_turn_steering_off():
    Path("run/steering/.ipynb_checkpoints").mkdir(parents=True)
    run = Run()
    assert run.steer("scale_lr: 0.5").applied and run.close() == [(1, "operator", ["scale_lr"])]
