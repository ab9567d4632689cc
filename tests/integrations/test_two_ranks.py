"""What `two_ranks.py` found under each framework, with DDP and with FSDP2."""

import contextlib
import json
from types import SimpleNamespace

import pytest
import torch

from autopilot import journal
from autopilot.journal.verify import replay
from tests.integrations import kit
from tests.survival import launch

FRAMEWORKS = ("Lightning", "Transformers", "Accelerate")
STACKS = [f"{name}/{layout}" for name in FRAMEWORKS for layout in ("ddp", "fsdp2")]
START = "import gc; gc.disable(); from tests.integrations.two_ranks import main; main(stacks)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with contextlib.chdir(folder):  # as text, so that the frameworks load with the collector off
        process = launch.start(exec, START, {"stacks": [*STACKS, "Transformers/tp"]})
    process.join()
    assert process.exitcode == 0
    return folder


@pytest.fixture(params=STACKS)
def stack(request, folder):
    return folder / request.param


def found(stack, scenario):
    first, second = (json.loads((stack / f"rank-{r}.json").read_text())[scenario] for r in (0, 1))
    assert first == second
    return first


def replayed(run_dir):
    """Something that `kit` reads as a pilot, once the journal has verified."""
    result = replay(journal.read(run_dir))
    assert result.verified
    return SimpleNamespace(run_dir=run_dir, decisions=result.decisions)


def test_a_healthy_run_keeps_its_bits(stack):
    for precision, (bare, guarded) in zip(("fp32", "bf16"), found(stack, "healthy"), strict=True):
        run = replayed(stack / f"healthy-{precision}")
        assert (run.decisions, kit.warnings(run)) == ([], "")
        assert max(kit.series(run, "grad_norm")) > 0.3
        assert torch.equal(torch.tensor(guarded["weights"]), torch.tensor(bare["weights"]))


def test_the_loss_and_the_norm_are_the_whole_batchs_and_the_clip_is_scaled(stack):
    net = kit.Job(dropout=0.0).build()
    loss = net(**torch.utils.data.default_collate(kit.rows(4 * kit.ROWS, 0)))["loss"]
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in net.parameters()])
    seen = kit.observed(replayed(stack / "measured"))[0].metrics
    expected = [loss.item(), norm.item(), 0.01]
    assert [seen[name] for name in ("loss", "grad_norm", "clip_norm")] == pytest.approx(expected)
    assert found(stack, "measured") == pytest.approx(0.04, rel=0.01)


def test_damage_on_one_rank_is_rolled_back_on_both(stack):
    rescued = found(stack, "damaged")
    assert rescued["decisions"] == [[6, "nan", ["rollback", "scale_lr"]]]
    assert rescued["val_loss"] < 0.65 and kit.warnings(replayed(stack / "damaged")) == ""


def test_overfitting_stops_both_ranks_with_the_best_weights(stack):
    stopped = found(stack, "overfitting")
    ((step, *decision),) = stopped["decisions"]
    assert decision == ["overfitting", ["restore_best", "stop"]]
    # A loop of one's own shares a validation with the next update.
    assert stopped["steps"] == step + (stack.parent.name == "Accelerate")
    losses = kit.series(replayed(stack / "overfitting"), "val_loss", "eval")
    assert stopped["val_loss"] == pytest.approx(min(losses), rel=1e-5)


def test_a_resumed_run_keeps_its_cut_and_ends_with_the_same_bits(stack):
    whole, resumed = found(stack, "resumed")
    assert torch.equal(torch.tensor(resumed["weights"]), torch.tensor(whole["weights"]))
    assert kit.decided(replayed(stack / "resumed")) == [(3, "nan", ["rollback", "scale_lr"])]


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_accelerates_own_checkpoint_carries_the_cut(folder, layout):
    whole, resumed = found(folder / "Accelerate" / layout, "resumed_by_accelerate")
    assert torch.equal(torch.tensor(resumed), torch.tensor(whole))
    run = replayed(folder / "Accelerate" / layout / "own")
    assert kit.decided(run) == [(3, "nan", ["rollback", "scale_lr"])]
    assert [seen.step for seen in kit.observed(run)] == [*range(1, 9), 6, 7, 8]


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_compiled_model_keeps_its_bits_and_is_rolled_back(folder, layout):
    bare, guarded, rescued = found(folder / "Accelerate" / layout, "compiled")
    assert torch.equal(torch.tensor(guarded["weights"]), torch.tensor(bare["weights"]))
    assert guarded["decisions"] == [] and rescued["val_loss"] < 0.7
    assert rescued["decisions"] == [[4, "nan", ["rollback", "scale_lr"]]]


def test_the_trainer_with_tensor_parallelism(folder):
    stack = folder / "Transformers/tp"
    bare, guarded, rescued = found(stack, "tensor_parallel")
    assert guarded == bare and replayed(stack / "healthy").decisions == []
    for name in ("loss", "grad_norm"):
        assert kit.series(replayed(stack / "healthy"), name) == pytest.approx(bare[name], rel=1e-5)
    assert kit.decided(replayed(stack / "damaged")) == [(3, "nan", ["rollback", "scale_lr"])]
    assert torch.tensor(rescued).isfinite().all()


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_one_rank_that_is_short_of_memory_still_makes_the_same_updates(folder, name):
    bare, rescued = found(folder / name / "ddp", "short_of_memory")
    assert rescued == pytest.approx(bare, abs=1e-5)
    assert {d.detector for d in replayed(folder / name / "ddp/short").decisions} == {"oom"}


@pytest.mark.parametrize("name", ["Lightning", "Transformers"])
def test_a_lack_of_memory_that_nothing_mends_is_recorded_and_raised(folder, name):
    assert found(folder / name / "ddp", "out_of_memory").startswith("CUDA out of memory")
    assert kit.decided(replayed(folder / name / "ddp/oom")) == [(1, "oom", ["alert"])]


@pytest.mark.parametrize("name", ["Lightning", "Transformers"])
def test_one_ranks_lack_of_memory_is_mended(folder, name):
    roomy, forward, backward = found(folder / name / "ddp", "one_rank_is_short")
    assert forward["weights"] == pytest.approx(roomy["weights"], abs=1e-6)
    assert kit.decided(replayed(folder / name / "ddp/forward")) == [(1, "oom", ["halve_batch"])]
    decisions = replayed(folder / name / "ddp/backward").decisions
    assert [d.evidence["phase"] for d in decisions] == ["backward", "batch"]
    assert backward["steps"] == 3
