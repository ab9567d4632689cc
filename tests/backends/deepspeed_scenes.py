"""What two ranks try under real DeepSpeed. They share one start, which takes most of the time."""

import math
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopilot
from autopilot.records import Observation, Start
from tests import toy
from tests.backends.deepspeed_job import (
    OFTEN,
    Fused,
    Job,
    batch,
    new_folder,
    settings,
    whole_weights,
)
from tests.distributed.cluster import gather
from tests.survival import launch
from tests.survival.launch import assert_same_bits

# Every stage, and every wrapper that DeepSpeed puts around a torch optimizer.
SET_UPS = [
    (0, "fp32"),
    (0, "bf16"),
    (1, "bf16 into fp32"),
    (2, "fp16"),
    (3, "bf16"),
]


def on_rank_1(fault):
    return fault if dist.get_rank() == 1 else None


def true_norm(weights, numbers):
    """Of the mean gradient over all ranks' rows of these batches, from plain torch."""
    model = toy.network()
    model.load_state_dict(weights)
    for number in numbers:
        (toy.loss_of(model)(toy.batch(number, 32)) / len(numbers)).backward()
    return torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()


def a_healthy_run_keeps_its_bits_and_has_the_true_loss_and_norm():
    for number, (stage, precision) in enumerate([*SET_UPS, (1, "fp32"), (3, "fp32")]):
        config = settings(stage, precision, accumulate=2, clip=0.3)
        bare = Job(config).initialize().train(range(1, 8))
        norm = true_norm(whole_weights(bare.model), [16, 17])
        bare.train([8])
        job = Job(config)
        job = job.wrap(**OFTEN).initialize() if number % 2 else job.initialize().wrap(**OFTEN)
        assert job.train(range(1, 9)).finish() == []
        assert_same_bits(job.learned(), bare.learned())
        losses = {step: sum(gather(loss)) / 2 for step, loss in job.losses.items()}
        assert toy.logged(job.pilot, "loss") == pytest.approx(losses)
        assert norm > 0.3 == toy.logged(job.pilot, "clip_norm")[8]
        rounding = 1e-5 if precision == "fp32" else 0.02
        assert toy.logged(job.pilot, "grad_norm")[8] == pytest.approx(norm, rel=rounding)
        (start,) = launch.records(job.pilot.run_dir, Start)
        assert (start.setup["zero_stage"], start.setup["parameters"]) == (stage, 291)
        assert not {"backward", "save_checkpoint"} & vars(job.engine).keys()


def the_loop_may_call_backward_itself_and_give_wrap_the_plain_objects():
    job = Job(settings(2, "fp16", accumulate=2)).initialize()
    job.pilot = autopilot.wrap(job.model, job.optimizer, config=toy.QUIET)
    job.train(range(1, 4), backward=lambda loss: job.engine.scale(loss).backward()).finish()
    losses = {step: sum(gather(loss)) / 2 for step, loss in job.losses.items()}
    assert toy.logged(job.pilot, "loss") == pytest.approx(losses)


def a_nan_batch_on_one_rank_is_skipped_by_both():
    for stage, precision in SET_UPS:
        config = settings(stage, precision, accumulate=2)
        bare = Job(config).initialize().train([1, 2])
        bare.scheduler.step()
        job = Job(config).initialize().wrap().train([1, 2, 3], on_rank_1(toy.bad_batches(3)))
        assert not job.engine.was_step_applied()
        assert job.train([4, 5, 6, 7]).finish() == [(3, "nan", ["skip_step"])]
        assert job.pilot.decisions[0].evidence["rank"] == 1
        assert_same_bits(job.learned(), bare.train([4, 5, 6, 7]).learned())


def a_nan_weight_on_one_rank_rolls_back_master_weights_and_optimizer_state():
    policies = [{"when": "nan", "do": "rollback"}]
    for stage, precision, kind in [
        *((*one, torch.optim.AdamW) for one in SET_UPS),
        (0, "bf16", Fused),
    ]:
        config = settings(stage, precision)
        job = Job(config, kind).wrap(**OFTEN, policies=policies).initialize().train(range(1, 9))
        if dist.get_rank() == 1:
            job.masters()[0].detach().view(-1)[0] = math.nan
        job.train(range(9, 14))
        ((at, detector, _),) = job.finish()
        assert detector == "nan" and job.pilot.decisions[0].restored_step == 5
        bare = Job(config, kind).initialize().train(range(1, 6))
        for _ in range(5, at):
            bare.scheduler.step()
        assert_same_bits(job.learned(), bare.train(range(at + 1, 14)).learned())


class Irregular(nn.Module):
    """It has frozen, tied and unused weights, buffers, and sizes that two ranks cannot halve."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Linear(8, 7), nn.BatchNorm1d(7), nn.Linear(7, 7), nn.Linear(7, 7)]
        self.layers, self.unused = nn.Sequential(*layers, nn.Linear(7, 3)), nn.Linear(1, 1)
        layers[0].weight.requires_grad, layers[3].weight = False, layers[2].weight

    def forward(self, x):
        return self.layers(x)


def irregular_shards_and_shards_that_have_moved_are_rolled_back():
    for model in (Irregular(), None):
        job = Job(settings(3), Fused, model=model).initialize().wrap(**OFTEN).train([1, 2])
        if model is None:
            job.engine.offload_states(pin_memory=False)
            job.engine.reload_states()
        sound = job.train([3, 4, 5]).learned(), [b.clone() for b in job.model.buffers()]
        job.train([6, 7, 8]).masters()[0].detach().fill_(math.nan)
        assert job.train([9]).finish()[0][:2] == (9, "nan")
        assert_same_bits((job.learned(), list(job.model.buffers())), sound)


def a_far_too_high_rate_is_rescued():
    for stage, precision in [(2, "bf16"), (3, "fp32")]:
        job = Job(settings(stage, precision), rate=30.0).initialize().wrap().train(range(1, 51))
        job.finish()
        assert any(d.restored_step is not None for d in job.pilot.decisions)
        assert toy.logged(job.pilot, "lr")[50] < 1
        assert sum(toy.logged(job.pilot, "loss")[step] for step in range(41, 51)) / 10 < 0.9


def every_stage_measures_the_same_slope_to_a_snapshot():
    def measured(stage, **zero):
        job = Job(settings(stage, **zero), torch.optim.SGD, 0.3).initialize().wrap()
        job.train(range(1, 41))
        job.scheduler.base_lrs = [300.0, 300.0]
        job.train([41])
        job.scheduler.base_lrs = [0.3, 0.3]
        assert "rollback" in job.train(range(42, 54)).finish()[0][2]
        assert job.pilot.decisions[0].evidence["diagnosis"]["source"] == "weight"
        seen = launch.records(job.pilot.run_dir, Observation)
        facts = next(one.facts for one in seen if one.kind == "test")
        return [facts[name] for name in ("slope", "distance", "relative_distance")]

    whole = measured(0)
    assert measured(2, round_robin_gradients=True, parameter_alignment=True) == pytest.approx(
        whole, rel=1e-3
    )
    assert measured(3) == pytest.approx(whole, rel=1e-3)


def changes_to_the_rate_and_the_clip_reach_the_update():
    changes = [{"scale_lr": 0.5}, {"scale_clip_norm": 0.25}]
    policy = {"when": {"metric": "loss", "above": 0}, "do": changes, "limit": 1}
    for stage, precision in SET_UPS:
        config = settings(stage, precision, clip=0.5)
        job = Job(config, torch.optim.SGD).initialize().wrap(policies=[policy])
        assert job.train([1, 2, 3]).finish()[0][0] == 1
        first = Job(config, torch.optim.SGD).initialize().train([1])
        tighter = settings(stage, precision, clip=0.125)
        bare = Job(tighter, torch.optim.SGD).initialize()
        first.engine.save_checkpoint(folder := new_folder())
        bare.engine.load_checkpoint(folder)
        bare.engine.optimizer.clip_grad = 0.125  # a checkpoint has its own
        bare.scheduler.base_lrs = [0.005, 0.005]
        for group in bare.optimizer.param_groups:
            group["lr"] /= 2
        assert_same_bits(job.learned(), bare.train([2, 3]).learned())
        assert job.engine.get_lr() == [2 * rate for rate in bare.engine.get_lr()]


def overflows_are_left_to_the_loss_scale_and_a_policy_can_set_it():
    policy = {"when": {"metric": "loss", "above": 0}, "do": {"reset_scaler": {"scale": 64}}}
    for stage in (1, 3):
        config = settings(stage, "fp16")
        config["fp16"]["initial_scale_power"] = 20
        bare = Job(config).initialize().train(range(1, 11))
        job = Job(config).initialize().wrap().train(range(1, 11))
        assert job.finish() == [] and 0 < job.engine.skipped_steps == bare.engine.skipped_steps
        assert_same_bits(job.learned(), bare.learned())
        assert toy.logged(job.pilot, "loss_scale")[1] == 2**20
        assert all(map(math.isfinite, toy.logged(job.pilot, "loss").values()))

        job.wrap(policies=[policy | {"limit": 1}]).train([11, 12]).finish()
        assert toy.logged(job.pilot, "loss_scale")[2] == 64 == job.engine.optimizer.cur_scale


HALVE_AT_ONCE = {"when": {"metric": "loss", "above": 0}, "do": {"scale_lr": 0.5}, "limit": 1}


def a_run_resumes_through_deepspeeds_checkpoints():
    for number, (stage, precision) in enumerate(SET_UPS):
        config, saved = settings(stage, precision), new_folder()
        first = Job(config).initialize().wrap(policies=[HALVE_AT_ONCE]).train([1, 2, 3])
        first.engine.save_checkpoint(saved, client_state={"epoch": 7})
        first.train([4, 5]).finish()
        job = Job(config).initialize()
        if number % 2:
            job.engine.load_checkpoint(saved)
        job.wrap(first.pilot.run_dir, resume=True, policies=[HALVE_AT_ONCE])
        if not number % 2:
            assert job.engine.load_checkpoint(saved)[1]["epoch"] == 7
        assert job.pilot.steps == 3
        assert job.train([4, 5]).finish() == toy.acts(first.pilot)
        assert_same_bits(job.learned(), first.learned())
        assert "autopilot" not in job.optimizer.param_groups[0]


def a_run_resumes_through_autopilots_checkpoints():
    for stage, precision in [(0, "fp32"), (2, "fp16"), (3, "bf16")]:
        config, every = settings(stage, precision), {"checkpoint": {"every_steps": 100}}
        bare = Job(config).initialize().train(range(1, 9))
        first = Job(config).initialize().wrap(**every).train([1, 2, 3])
        first.finish()
        job = Job(config).wrap(first.pilot.run_dir, resume=True, **every).initialize()
        assert job.pilot.steps == job.engine.global_steps == 3
        job.train(range(4, 9)).finish()
        assert_same_bits(job.learned(), bare.learned())

    with pytest.raises(autopilot.AutopilotError):
        Job(settings(2, "bf16")).initialize().wrap(first.pilot.run_dir, resume=True)
    plain = Job(config).wrap(first.pilot.run_dir, resume=True)
    with plain.pilot, pytest.raises(autopilot.AutopilotError):
        plain.optimizer.step()


def the_best_weights_come_back_and_load_into_a_plain_model():
    policy = {"when": {"metric": "val_loss", "above": 5}, "do": ["restore_best", "stop"]}
    for stage in (2, 3):
        job = Job(settings(stage)).initialize().wrap(policies=[policy]).train([1, 2])
        best = job.learned()[:2]
        job.pilot.observe(val_loss=1.0)
        job.train([3, 4]).pilot.observe(val_loss=9.0)
        with pytest.raises(autopilot.TrainingStopped):
            job.train([5, 6])
        job.finish()
        assert_same_bits(job.learned()[:2], best)
        assert_same_bits(torch.load(Path(job.pilot.run_dir, "best.pt")), best[0])


def what_is_not_served_is_refused_by_name():
    import deepspeed

    offload = settings(2, offload_optimizer={"device": "cpu"})
    offload["zero_force_ds_cpu_optimizer"] = False  # which needs a compiler
    with pytest.raises(autopilot.AutopilotError, match="offloading"):
        Job(offload).initialize().wrap()
    early = Job(offload).wrap()
    with pytest.raises(autopilot.AutopilotError, match="offloading"):
        early.initialize()
    assert early.pilot.closed

    for name, config in {
        "ZeRO": settings(3, zero_hpz_partition_size=2),
        "compute_grad_norm": settings(2, clip=0, compute_grad_norm=False),
        "torch_autocast": settings(0) | {"torch_autocast": {"enabled": True, "dtype": "float16"}},
    }.items():
        with pytest.raises(autopilot.AutopilotError, match=f"DeepSpeed's {name}"):
            Job(config).initialize().wrap()

    unseen = Job(settings(2))
    with pytest.MonkeyPatch.context() as patch:  # as if it were imported only after `wrap`
        patch.delitem(sys.modules, "deepspeed.runtime.engine")
        unseen.wrap()
    with unseen.pilot, pytest.raises(autopilot.AutopilotError, match="import deepspeed"):
        unseen.initialize().train([1])

    job = Job(settings(1)).initialize().wrap()
    with job.pilot, pytest.raises(autopilot.AutopilotError):
        job.pilot.step(toy.loss_of(job.engine), batch(1))

    stages = deepspeed.PipelineModule(list(toy.network()), num_stages=2, loss_fn=torch.dot)
    optimizer = torch.optim.SGD(stages.parameters(), 0.1)
    engine, *_ = deepspeed.initialize(model=stages, optimizer=optimizer, config=settings(0))
    with pytest.raises(autopilot.AutopilotError, match="pipeline"):
        autopilot.wrap(engine, optimizer)
    deepspeed.utils.groups.mpu = None  # which the pipeline has set for the whole process


SCENES = [
    a_healthy_run_keeps_its_bits_and_has_the_true_loss_and_norm,
    the_loop_may_call_backward_itself_and_give_wrap_the_plain_objects,
    a_nan_batch_on_one_rank_is_skipped_by_both,
    a_nan_weight_on_one_rank_rolls_back_master_weights_and_optimizer_state,
    irregular_shards_and_shards_that_have_moved_are_rolled_back,
    a_far_too_high_rate_is_rescued,
    every_stage_measures_the_same_slope_to_a_snapshot,
    changes_to_the_rate_and_the_clip_reach_the_update,
    overflows_are_left_to_the_loss_scale_and_a_policy_can_set_it,
    a_run_resumes_through_deepspeeds_checkpoints,
    a_run_resumes_through_autopilots_checkpoints,
    the_best_weights_come_back_and_load_into_a_plain_model,
    what_is_not_served_is_refused_by_name,
]
