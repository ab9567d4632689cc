"""Contract tests: each fails if Transformers renames a private name, or changes what it means."""

from pathlib import Path

import pytest
import torch
import transformers
from transformers.integrations.integration_utils import MLflowCallback, WandbCallback

import autopilot
from autopilot.integrations import transformers_private as private
from tests.integrations import kit
from tests.integrations.kit import Job


def test_each_wrapped_method_spans_the_event_that_it_is_wrapped_for():
    inside, spans = [], {}

    def traced(*args, **kwargs):
        def trace(name, method):
            def call(*args, **kwargs):
                inside.append(name)
                result = method(*args, **kwargs)
                if Path("saved/checkpoint-1/trainer_state.json").exists():
                    spans.setdefault("state file", name)
                inside.pop()
                return result

            return call

        trainer = transformers.Trainer(*args, **kwargs)
        names = (private.RUN_EPOCH, private.EVALUATE, private.SAVE_CHECKPOINT)
        for name in (*names, private.FINALIZE_TRAINING):
            setattr(trainer, name, trace(name, getattr(trainer, name)))
        return trainer

    class Events(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            spans["update"] = inside[-1]

        def on_evaluate(self, *args, **kwargs):
            spans["evaluation"] = inside[-1]

        def on_train_end(self, *args, **kwargs):
            spans["end"] = inside[-1]

    kit.Transformers().train(Job(1, validate_every=1, save_every=1), Events(), trainer=traced)
    assert spans == {
        "update": private.RUN_EPOCH,
        "evaluation": private.EVALUATE,
        "state file": private.SAVE_CHECKPOINT,
        "end": private.FINALIZE_TRAINING,
    }


def test_the_trainer_clips_in_one_method_and_logs_what_that_returns():
    unclipped = type(
        "Unclipped", (transformers.Trainer,), {private.CLIP_GRAD_NORM: lambda *_: 42.0}
    )
    framework = kit.Transformers()
    job = Job(2, clip=1e-3, sgd=True, settings={"logging_steps": 1})
    weights = kit.weights(framework.train(job, trainer=unclipped))
    assert framework.trainer.state.log_history[0]["grad_norm"] == 42.0
    assert torch.equal(weights, kit.weights(framework.train(Job(2, sgd=True))))


@pytest.mark.parametrize("kind", [MLflowCallback, WandbCallback])
def test_a_tracker_callback_sets_up_once(kind):
    callback, calls = kind(), []
    callback.setup = lambda *args, **kwargs: calls.append(args)
    assert not private.has_started_run(callback)
    callback._initialized = True
    callback.on_train_begin(None, transformers.TrainerState(), None)
    assert private.has_started_run(callback) and calls == []


def test_a_training_step_prepares_its_inputs_in_one_method():
    def relabelled(self, inputs):
        return {**inputs, "labels": torch.zeros_like(inputs["labels"])}

    own = type("Own", (transformers.Trainer,), {private.PREPARE_INPUTS: relabelled})
    weights = [
        kit.weights(kit.Transformers().train(Job(1), trainer=t)) for t in (own, own.__base__)
    ]
    assert not torch.equal(*weights)


def test_a_trainer_without_one_of_the_methods_is_refused():
    with pytest.raises(autopilot.AutopilotError, match=f"no Trainer.{private.RUN_EPOCH}"):
        private.require_known_trainer(object())
