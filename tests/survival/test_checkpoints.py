import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch

import autopilot
from autopilot.errors import AutopilotError
from autopilot.records import Start
from autopilot.state import checkpoint_writer
from benchmarks import soak
from tests import toy
from tests.survival import job, launch
from tests.survival.damage import Pickled, sign
from tests.survival.launch import assert_same_bits, checkpoints, records, verified, warnings

NEWEST = Path("run/checkpoints/step-000000044")


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    job.crash(folder / "run", 46)
    return folder / "run"


@pytest.fixture
def expected(kept):
    """Puts a run that failed at step 46 into ./run."""
    shutil.copytree(kept, "run")
    return job.undisturbed()[0]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def plant_code(folder):
    torch.save({"optimizer": Pickled()}, folder / "training.pt")
    sign(folder)


def edit_manifest(folder, old, new):
    (folder / "manifest.json").write_text((folder / "manifest.json").read_text().replace(old, new))


DAMAGE = {
    "a flipped bit in the weights": lambda f: flip(f / "model.pt"),
    "a flipped bit in the best weights": lambda f: flip(f / "best.pt"),
    "a short file": lambda f: os.truncate(f / "training.pt", 100),
    "a missing file": lambda f: (f / "training.pt").unlink(),
    "no manifest": lambda f: (f / "manifest.json").unlink(),
    "an empty manifest": lambda f: (f / "manifest.json").write_text(""),
    "another kind of JSON": lambda f: (f / "manifest.json").write_text("[1]"),
    "a changed step": lambda f: edit_manifest(f, '"step": 44', '"step": 45'),
    "a changed format": lambda f: edit_manifest(f, '"format": 3', '"format": 4'),
    "pickled code": plant_code,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(expected, damage):
    DAMAGE[damage](NEWEST)
    assert_same_bits(job.train("run"), expected)
    assert records("run", Start)[-1].step == 40
    assert "step-000000044 is damaged" in warnings("run")
    assert NEWEST.with_name(f"damaged-{NEWEST.name}").exists()
    assert not Path("code-ran").exists()
    verified("run")


def test_with_every_checkpoint_damaged_and_a_torn_journal_it_starts_over(expected):
    for path in Path("run").glob("checkpoints/*/model.pt"):
        flip(path)
    with Path("run/decisions.jsonl").open("a") as file:
        file.write('{"type": "observ')
    assert_same_bits(job.train("run"), expected)
    assert "starts from the beginning" in warnings("run")
    verified("run")


def test_a_kill_while_a_step_is_written_again_leaves_the_earlier_copy(expected):
    NEWEST.rename(NEWEST.with_name(f"{NEWEST.name}-replaced"))
    assert_same_bits(job.train("run"), expected)
    assert records("run", Start)[-1].step == 44


@pytest.mark.parametrize(("gone", "step"), [(NEWEST.parent, 0), (NEWEST, 40)])
def test_checkpoints_that_the_journal_records_are_not_missed_in_silence(expected, gone, step):
    shutil.rmtree(gone)
    assert_same_bits(job.train("run"), expected)
    job.train("run")
    assert warnings("run").count("a checkpoint of step 44, which is missing") == 1
    assert f"goes on from step {step}" in warnings("run")
    verified("run")


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def wrap(model, kind=torch.optim.AdamW, resume=True, **config):
    optimizer = kind(model.parameters(), 0.1)
    return autopilot.wrap(model, optimizer, config=toy.QUIET | config, run_dir="run", resume=resume)


def test_what_is_refused_loses_nothing(expected):
    before, same = contents(), toy.network(batch_norm=True)
    with pytest.raises(AutopilotError, match="already holds a run; pass resume=True"):
        wrap(same, resume=False)
    with pytest.raises(AutopilotError, match=r"another model: .*weight"):
        wrap(torch.nn.Linear(8, 3))
    with pytest.raises(AutopilotError, match="another optimizer: AdamW"):
        wrap(same, torch.optim.SGD)
    assert contents() == before
    sign(NEWEST, format=4)
    with pytest.raises(AutopilotError, match=r"format 4 .* upgrade"):
        wrap(same)
    assert checkpoints("run") == [36, 40, 44]


def second_process():
    with pytest.raises(AutopilotError, match="in use by a live run"):
        wrap(toy.network())


def test_a_second_live_process_is_refused():
    with wrap(toy.network()):
        assert launch.run(second_process) == 0
        second_process()
    assert len(records("run", Start)) == 1


def test_weights_load_strictly_into_the_plain_model():
    model, best = toy.network(batch_norm=True), None
    with wrap(torch.compile(model), checkpoint={"every_steps": 1, "keep": 2}) as pilot:
        for index in pilot.batches(range(6)):
            pilot.step(toy.loss_of(model), toy.batch(index))
            pilot.observe(val_loss=1.0 + 1e-4 * abs(index - 1))
            if index == 1:
                best = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert checkpoints("run") == [5, 6]
    for path, weights in {
        "best.pt": best,
        "checkpoints/step-000000006/model.pt": model.state_dict(),
    }.items():
        plain = toy.network(seed=1, batch_norm=True)
        plain.load_state_dict(torch.load(f"run/{path}", weights_only=True), strict=True)
        assert_same_bits(plain.state_dict(), weights)
    Path("run/best.pt").write_bytes(b"the user's own")
    with wrap(model) as pilot:
        assert pilot.steps == 6


def test_a_checkpoint_by_time_is_written_while_training_goes_on(monkeypatch):
    go_on, save_file = threading.Event(), checkpoint_writer.save_file
    monkeypatch.setattr(
        checkpoint_writer, "save_file", lambda *args: (go_on.wait(60), save_file(*args))
    )
    model = toy.network()
    with wrap(model, resume=False, checkpoint={"every_minutes": 1e-9, "keep": 9}) as pilot:
        for index in pilot.batches(range(2)):
            pilot.step(toy.loss_of(model), toy.batch(index))
            if not index:
                first = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            else:
                assert checkpoints("run") == []
                go_on.set()
    assert_same_bits(torch.load("run/checkpoints/step-000000001/model.pt"), first)


def train_with_a_full_disk():
    def after(pilot):  # from step 10 to step 30, no file can grow past 4 KB
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        limit = 4096 if 10 <= pilot.steps < 30 else unlimited
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited))

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    torch.save(job.train("full", after=after, checkpoint={"every_steps": 4, "keep": 99}), "out.pt")


def test_a_full_disk_warns_and_training_goes_on(expected):
    assert launch.run(train_with_a_full_disk) == 0
    assert_same_bits(torch.load("out.pt"), expected)
    assert warnings("full").count("could not be written (File too large)") == 1
    assert {4, 32, 48} <= set(checkpoints("full")) and 20 not in checkpoints("full")
    assert not list(Path("full").glob("checkpoints/partial-*"))
    verified("full")


def short_soak():
    result = soak.soak(Path("soak"), kills=6, steps=80)
    assert result.kills == 6 and result.inside_a_write


def test_sigkill_at_random_moments():
    assert launch.run(short_soak) == 0
