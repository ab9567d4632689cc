"""Runs stacks, such as `Lightning/fsdp2`, on one pair of ranks.

The ranks are forked, so that the imports are paid for once. Each writes what it found to a file.
"""

import contextlib
import dataclasses
import gc
import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from accelerate import (
    DataLoaderConfiguration,
    DistributedType,
    FullyShardedDataParallelPlugin,
    ParallelismConfig,
)
from accelerate.state import AcceleratorState, PartialState
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import default_collate
from transformers.distributed import DistributedConfig

import autopilot
from tests.integrations import kit
from tests.integrations.kit import QUIET, Job

CUT = {"when": "nan", "do": ["rollback", {"scale_lr": 0.5}]}
LOOSEN = {"when": {"metric": "loss", "above": 0}, "do": {"scale_clip_norm": 4}, "limit": 1}


class Sharded(kit.Module):
    def configure_model(self):
        for part in (self.net.middle, self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


@contextlib.contextmanager
def fsdp_on_the_cpu():
    """Accelerate ignores its FSDP plugin on a CPU, so this does what it does on a GPU."""
    begin = AcceleratorState.__init__

    def begin_with_plugin(state, *args, fsdp_plugin=None, **kwargs):
        begin(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    with (
        mock.patch.object(AcceleratorState, "__init__", begin_with_plugin),
        mock.patch.dict(os.environ),
    ):
        yield


class Stack:
    """A framework on this rank, with the model in full copies or `sharded`."""

    def __init__(self, framework, rank, sharded):
        self.framework, self.rank, self.sharded = framework, rank, sharded

    def settings(self):
        by_size = {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 1000}
        if not self.sharded:
            return {}
        if isinstance(self.framework, kit.Lightning):
            return {"strategy": ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)}
        if isinstance(self.framework, kit.Transformers):
            return {
                "fsdp": True,
                "fsdp_config": by_size | {"state_dict_type": "SHARDED_STATE_DICT"},
            }
        return {"fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=2, **by_size)}

    def run(self, job, name=None, **config):
        """Without a `name` it is the bare run."""
        framework = self.framework
        gc.freeze()  # the frameworks and the run go through all the interpreter's objects
        kit.reset_accelerate()
        job = dataclasses.replace(job, ranks=2, settings=self.settings() | job.settings)
        callbacks = [framework.Callback(QUIET | config, name)] if name else []
        in_lightning = self.sharded and isinstance(framework, kit.Lightning)
        net = framework.train(job, *callbacks, **({"module": Sharded} if in_lightning else {}))
        found = {"weights": kit.weights(net).tolist(), "steps": framework.steps}
        assert isinstance(net.middle.weight, DTensor) == self.sharded
        if name:
            found["decisions"] = kit.decided(callbacks[0].pilot)
            found["val_loss"] = kit.validation_loss(net)
        return found


def healthy(stack):
    jobs = {kind: Job(6, 2, kind, clip=0.3, validate_every=3) for kind in ("fp32", "bf16")}
    return [[stack.run(job), stack.run(job, f"healthy-{kind}")] for kind, job in jobs.items()]


def measured(stack):
    """Every update takes in all the data, and its length is that of the clip."""
    job = Job(4, 2, clip=0.01, lr=1.0, sgd=True, dropout=0.0, data=kit.rows(4 * kit.ROWS, 0))
    weights = []
    job.after_step = lambda net, step: weights.append(kit.weights(net))
    stack.run(job, "measured", policies=[LOOSEN])
    return float((weights[-1] - weights[-2]).norm())


def damaged(stack):
    return stack.run(Job(12, clip=1.0, after_step=kit.ruin_at(5 if stack.rank else -1)), "damaged")


def overfitting(stack):
    return stack.run(kit.overfitting(), "overfitting", defaults="bold")


def resumed(stack):
    """A rate is cut for good, and then the run dies in its third pass over the data."""

    def die(net, step):
        kit.ruin_at(2)(net, step)
        if step == 10:
            raise KeyError

    job = Job(14, data=kit.rows(6 * kit.ROWS, 0), dropout=0.0, after_step=kit.ruin_at(2))
    if isinstance(stack.framework, kit.Accelerate):  # its order then depends on the loader's count
        job.settings = {"dataloader_config": DataLoaderConfiguration(use_seedable_sampler=True)}
    save_every = 9 if isinstance(stack.framework, kit.Lightning) else 7  # it resumes at an epoch
    whole = stack.run(job, "whole", policies=[CUT])
    with contextlib.suppress(KeyError):
        dying = dataclasses.replace(job, save_every=save_every, after_step=die)
        stack.run(dying, "resumed", policies=[CUT])
    torch.distributed.barrier()
    again = dataclasses.replace(job, resume_from=save_every, after_step=kit.nothing)
    return whole, stack.run(again, "resumed", policies=[CUT])


def short_of_memory(stack):
    """The second rank has room for half a batch."""

    def limit(module, args, output):
        if stack.rank and module.training and len(output) > kit.ROWS // 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    job = Job(4, lr=0.5, sgd=True, dropout=0.0)
    short = dataclasses.replace(job, prepare=lambda net: net.middle.register_forward_hook(limit))
    bare, rescued = stack.run(job), stack.run(short, "short")
    return bare["weights"], rescued["weights"]


def out_of_memory(stack):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    try:
        return stack.run(Job(prepare=lambda net: net.last.register_forward_hook(fail)), "oom")
    except torch.OutOfMemoryError as error:
        return str(error)


def one_rank_is_short(stack):
    """Of memory for a whole batch, in the forward pass, and then in a backward pass."""

    def run(where):
        def fail(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        def check(module, args, output):
            if where and stack.rank and output.requires_grad and len(output) > kit.ROWS // 2:
                fail() if where == "forward" else output.register_hook(fail)

        job = Job(3, lr=0.5, sgd=True, dropout=0.0)
        job.prepare = lambda net: net.middle.register_forward_hook(check)
        return stack.run(job, where)

    return run(None), run("forward"), run("backward")


def resumed_by_accelerate(stack):
    """The script's own `save_state` and `load_state`, which the pilot is registered for."""

    def run(name, first, last):
        kit.reset_accelerate()
        job = Job(ranks=2, dropout=0.0, settings=stack.settings())
        model, optimizer, scheduler, _ = stack.framework.prepare(job)
        accelerator = stack.framework.accelerator
        config = QUIET | {"policies": [CUT], "checkpoint": False}
        options = {"config": config, "run_dir": name, "resume": True}
        with autopilot.wrap(model, optimizer, scheduler, **options) as pilot:
            accelerator.register_for_checkpointing(pilot)
            if first > 1:
                accelerator.load_state(f"{name}-state")
            for step in range(first, last + 1):
                batch = default_collate(kit.rows(kit.ROWS, 2 * step + stack.rank))
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                kit.ruin_at(2)(stack.framework.net, step)
                if step == 5:
                    accelerator.save_state(f"{name}-state")
        torch.distributed.barrier()
        return kit.weights(stack.framework.net).tolist()

    whole = run("own", 1, 8)
    return whole, run("own", 6, 8)


def compiled(stack):
    job = Job(6, 2, clip=0.3, prepare=lambda net: net.compile(backend="aot_eager"))
    ruined = dataclasses.replace(job, after_step=kit.ruin_at(3 if stack.rank else -1))
    return stack.run(job), stack.run(job, "compiled"), stack.run(ruined, "compiled-damaged")


def tensor_parallel(stack):
    """A Llama that Transformers splits by rows and columns as it loads it."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    torch.distributed.barrier()
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 6))]

    def run(name, after_step=kit.nothing):
        gc.freeze()
        kit.reset_accelerate()
        split = DistributedConfig(tp_size=2)
        model = transformers.LlamaForCausalLM.from_pretrained("llama", distributed_config=split)
        job = Job(
            4, clip=0.1, data=texts, ranks=2, after_step=after_step, settings={"logging_steps": 1}
        )
        job.build = lambda: model
        job.optimize = lambda net: (None, None)
        with mock.patch.object(ParallelismConfig, "_validate_accelerator"):  # it refuses a CPU
            stack.framework.train(job, *[stack.framework.Callback(QUIET, name)] if name else [])
        assert isinstance(model.model.layers[0].mlp.up_proj.weight, DTensor)
        logs = stack.framework.trainer.state.log_history[:-1]
        logged = {name: [log[name] for log in logs] for name in ("loss", "grad_norm")}
        return {"weights": kit.weights(model).tolist()} | logged

    def ruin(model, step):
        if (step, stack.rank) == (2, 1):
            model.model.layers[0].mlp.up_proj.weight.data.to_local()[0, 0] = torch.nan

    return run(None), run("healthy"), run("damaged", ruin)["weights"]


def scenarios_of(name, layout):
    if layout == "tp":
        return [tensor_parallel]
    own = {
        ("Lightning", "ddp"): [one_rank_is_short, out_of_memory],
        ("Transformers", "ddp"): [one_rank_is_short, out_of_memory],
        ("Accelerate", layout): [resumed_by_accelerate, compiled],
    }
    usual = [healthy, measured, damaged, overfitting, resumed]
    return usual + [short_of_memory] * (layout == "ddp") + own.get((name, layout), [])


def be_rank(rank, port, stacks):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="job")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0")
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo")
    # Older Trainers load the optimizer's state to "cpu:0", which torch does not know.
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, place: storage if place.startswith("cpu") else None
    )
    for folder in map(Path, stacks):
        name, layout = folder.parts
        stack = Stack(getattr(kit, name)(), rank, layout == "fsdp2")
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(folder), fsdp_on_the_cpu():
            found = {each.__name__: each(stack) for each in scenarios_of(name, layout)}
            Path(f"rank-{rank}.json").write_text(json.dumps(found))


def main(stacks):
    import deepspeed  # noqa: F401  # Accelerate would import it on each rank

    gc.freeze()
    gc.enable()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=be_rank, args=(r, port, stacks), daemon=True) for r in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(300)
    if any(process.exitcode != 0 for process in ranks):
        sys.exit("a rank failed or hung")
