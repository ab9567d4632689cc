"""DeepSpeed on two ranks under Accelerate, the Trainer and `autopilot run`."""

import gc
import math
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType
from accelerate.state import AcceleratorState, GradientState, PartialState

import autopilot
from autopilot.integrations.script import hooks
from autopilot.integrations.script.process import LaunchSettings
from autopilot.integrations.transformers import AutopilotCallback
from autopilot.records import Observation, Start
from tests import toy
from tests.backends.deepspeed_job import Job, batch, finish, new_folder, settings, whole_weights
from tests.distributed.cluster import gather
from tests.survival import launch
from tests.survival.launch import assert_same_bits


def reset_accelerate():
    gc.freeze()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    # Under DeepSpeed, Accelerate would count the ranks only on a GPU.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)


def accelerate_keeps_its_bits_skips_and_rolls_back():
    def trained(wrapped, steps, bad_step=None, ruin_at=None):
        reset_accelerate()
        plugin = DeepSpeedPlugin(hf_ds_config=settings(2, accumulate=2, clip=0.3))
        accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
        job, losses = Job(None), []
        model, optimizer, scheduler = accelerator.prepare(job.model, job.optimizer, job.scheduler)
        pilot = wrapped and autopilot.wrap(model, optimizer, scheduler, config=toy.QUIET)
        for number in range(2 * steps):
            x, y = batch(number)
            if number // 2 + 1 == bad_step and dist.get_rank() == 1:
                x = x * math.nan
            if number == ruin_at and dist.get_rank() == 1:
                job.model[0].weight.data.fill_(math.nan)
            with accelerator.accumulate(model):
                losses.append(loss := toy.loss_of(model)((x, y)))
                accelerator.backward(loss)
                accelerator.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return pilot, whole_weights(job.model), sum(gather(sum(losses[:2]).item())) / 4

    pilot, weights, first_loss = trained(True, 5, bad_step=5)
    assert finish(pilot) == [(5, "nan", ["skip_step"])]
    assert toy.logged(pilot, "loss")[1] == pytest.approx(first_loss)
    assert_same_bits(weights, trained(False, 4)[1])
    pilot, weights, _ = trained(True, 6, ruin_at=6)
    assert finish(pilot) == [(4, "nan", ["rollback", "scale_lr"])]
    assert all(weight.isfinite().all() for weight in weights.values())


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = toy.network()

    def forward(self, x, labels):
        return {"loss": toy.loss_of(self.network)((x, labels))}


class Poison(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 7 and dist.get_rank() == 1:
            weight = model.network[0].weight
            getattr(weight, "ds_tensor", weight).data.fill_(math.nan)


def train_with_trainer(stage, *callbacks, resume=None):
    """DeepSpeed builds the optimizer and the schedule."""
    reset_accelerate()
    config = settings(stage, accumulate=2, clip="auto")
    config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 3}}
    arguments = transformers.TrainingArguments(
        f"saved-{stage}",
        deepspeed=config,
        max_steps=10,
        warmup_steps=3,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        max_grad_norm=0.3,
        logging_steps=1,
        save_steps=4,
        eval_strategy="steps",
        eval_steps=5,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    rows = [{"x": x, "labels": y} for x, y in zip(*toy.batch(0, 640), strict=True)]
    trainer = transformers.Trainer(
        Classifier(), arguments, train_dataset=rows, eval_dataset=rows[:32], callbacks=[*callbacks]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume and f"saved-{stage}/checkpoint-{resume}")
    return trainer


def the_trainer_keeps_its_bits_resumes_and_rolls_back():
    for stage in (2, 3):
        bare = train_with_trainer(stage)
        callback = AutopilotCallback(toy.QUIET, new_folder())
        trainer = train_with_trainer(stage, callback)
        assert finish(callback.pilot) == []
        assert_same_bits(whole_weights(trainer.model), whole_weights(bare.model))
        for name in ("loss", "grad_norm"):
            own = {one["step"]: one[name] for one in bare.state.log_history if name in one}
            assert toy.logged(callback.pilot, name) == pytest.approx(own, rel=1e-3)
            assert [one[name] for one in trainer.state.log_history if name in one] == [
                *own.values()
            ]
        assert toy.logged(callback.pilot, "clip_norm")[1] == 0.3
        assert toy.logged(callback.pilot, "val_loss").keys() == {5, 10}

        resumed = AutopilotCallback(toy.QUIET)
        trainer = train_with_trainer(stage, resumed, Poison(), resume=4)
        assert (resumed.pilot.run_dir, resumed.pilot.steps) == (callback.pilot.run_dir, 10)
        assert [act[:2] for act in finish(resumed.pilot)] == [(8, "nan")]
        assert resumed.pilot.decisions[0].restored_step == 4
        assert all(weight.isfinite().all() for weight in whole_weights(trainer.model).values())


def autopilot_run_finds_the_engine():
    """It comes last, since the command's hooks stay in the process."""
    set_ups = [(0, "bf16"), (3, "fp32")]
    bare = [Job(settings(*one)).initialize().train([1, 2, 3]).learned() for one in set_ups]
    Path(config := f"quiet-{dist.get_rank()}.yaml").write_text(str(toy.QUIET))
    launched = LaunchSettings(config, str(Path("launched").resolve()), "marker", 0)
    os.environ.update(launched.as_environment())
    hooks.install()
    for folder, set_up, expected in zip(["launched", "launched/run-2"], set_ups, bare, strict=True):
        job = Job(settings(*set_up)).initialize()
        job.train([1, 2, 3, 4], toy.bad_batches(4) if dist.get_rank() else None)
        assert_same_bits(job.learned(), expected)
        hooks._current_watch().close(None)
        dist.barrier()
        assert launch.verified(folder) == [(4, "nan", ["skip_step"])]
        first = launch.records(folder, Observation)[0]
        assert first.metrics["loss"] == pytest.approx(sum(gather(job.losses[1])) / 2)
        assert first.metrics["clip_norm"] == 1 and not launch.warnings(folder)

    for steps in ([1, 2], [3]):  # as a script that resumes by itself
        job = Job(settings(3)).initialize()
        job.engine.load_checkpoint("its-own")
        job.train(steps).engine.save_checkpoint("its-own")
        hooks._current_watch().close(None)
        dist.barrier()
    assert [start.step for start in launch.records("launched/run-3", Start)] == [0, 2]


SCENES = [
    accelerate_keeps_its_bits_skips_and_rolls_back,
    the_trainer_keeps_its_bits_resumes_and_rolls_back,
    autopilot_run_finds_the_engine,
]
