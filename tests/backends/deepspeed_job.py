"""A small task on a real DeepSpeed engine, for ranks that are connected over gloo."""

import copy
import gc
import itertools
import logging
import os

import torch
import torch.distributed as dist

import autopilot
from tests import toy
from tests.distributed.cluster import gather
from tests.survival import launch

PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "bf16 into fp32": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 10, "loss_scale_window": 4}},
}
OFTEN = {"snapshots": {"every_steps": 5, "trust_after": 1}}
_folders = itertools.count()


class Fused(torch.optim.AdamW):
    """Gets the flat master weights of DeepSpeed's FusedAdam, which itself needs a compiler."""


def import_deepspeed():
    """Lets it run on any CPU, and with no compiler."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    import deepspeed.runtime.zero.muon.muon_optimizer  # which each rank's first engine would

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.runtime.engine.FusedAdam = deepspeed.ops.adam.fused_adam.FusedAdam = Fused
    deepspeed.runtime.bf16_optimizer.see_memory_usage = lambda *_, **__: None  # slow, and prints
    deepspeed.utils.logger.setLevel(logging.ERROR)


def connect():
    """Lets DeepSpeed use the ranks' process group."""
    import deepspeed

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1")
    deepspeed.init_distributed("gloo")


def settings(stage, precision="fp32", accumulate=1, clip=1.0, **zero):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if stage == 3:  # the biases stay whole between passes, and the matrices do not
        buckets |= {"stage3_param_persistence_threshold": 30, "sub_group_size": 50}
    return {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": clip,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, **buckets, **zero},
        **copy.deepcopy(PRECISIONS[precision]),
    }


def batch(number, dtype=torch.float32):
    """This rank's share of the rows."""
    x, y = (part[dist.get_rank() :: dist.get_world_size()] for part in toy.batch(number, 32))
    return x.to(dtype), y


def new_folder():
    return f"run-{next(_folders)}"


def whole_weights(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: p.detach().clone() for name, p in model.named_parameters()}


class Job:
    """Two parameter groups and a schedule. The engine is built by `initialize`."""

    def __init__(self, config, kind=torch.optim.AdamW, rate=0.01, model=None):
        self.config, self.model, self.pilot = config, model or toy.network(), None
        parameters = list(self.model.parameters())
        groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "weight_decay": 0}]
        self.optimizer = kind(groups, rate)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 0.999**n)
        self.engine = None
        self.losses = {}  # this rank's, by step

    def initialize(self):
        import deepspeed

        gc.freeze()  # engines and runs go through the interpreter's objects
        self.engine, *_ = deepspeed.initialize(
            model=self.model,
            optimizer=self.optimizer,
            lr_scheduler=self.scheduler,
            config=self.config,
        )
        return self

    def wrap(self, run_dir=None, resume=False, **config):
        given = (self.model, self.optimizer, self.scheduler)
        if self.engine is not None:
            given = (self.engine, self.engine.optimizer)
        self.pilot = autopilot.wrap(
            *given, config=toy.QUIET | config, run_dir=run_dir or new_folder(), resume=resume
        )
        return self

    def train(self, steps, before=None, backward=None):
        """`before(step, x, y)` plants faults, and may return another batch."""
        engine, parts = self.engine, self.engine.gradient_accumulation_steps()
        for step in steps:
            self.losses[step] = 0.0
            for part in range(parts):
                x, y = batch(step * parts + part, next(self.model.parameters()).dtype)
                x, y = (before and before(step, x, y)) or (x, y)
                loss = torch.nn.functional.cross_entropy(engine(x).float(), y)
                self.losses[step] += loss.item() / parts
                (backward or engine.backward)(loss)
                engine.step()
        return self

    def masters(self):
        """This rank's part of the weights that the optimizer steps."""
        in_groups = [p for group in self.optimizer.param_groups for p in group["params"]]
        return getattr(self.engine.optimizer, "fp32_partitioned_groups_flat", in_groups)

    def learned(self):
        states = [self.optimizer.state.get(master, {}) for master in self.masters()]
        masters = [master.detach() for master in self.masters()]
        return copy.deepcopy([whole_weights(self.model), masters, states])

    def finish(self):
        return finish(self.pilot)


def finish(pilot):
    """Closes the run, and returns the decisions, which all ranks took alike and which replay."""
    pilot.close()
    acts = toy.acts(pilot)
    assert all(theirs == acts for theirs in gather(acts))
    assert launch.verified(pilot.run_dir) == acts
    assert not toy.warnings(pilot), toy.warnings(pilot)
    return acts
