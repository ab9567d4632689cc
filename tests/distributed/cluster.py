"""Ranks as real processes over gloo, and the runs that they share."""

import gc
import json
import multiprocessing
import os
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import autopilot
from tests import toy
from tests.survival import launch


def _enter(rank, size, meeting, target, args):
    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=size)
    target(*args)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def keep_to_own_cores():
    """gloo spins while a thread that it waits for is held up on another test worker's core."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[worker % len(cores) :: workers])


def _fork_ranks(size, meeting, target, args, prepare):
    """This process has imported the target's module, once for all ranks."""
    keep_to_own_cores()
    if prepare:
        prepare()
    gc.freeze()
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=_enter, args=(rank, size, meeting, target, args)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    meeting.with_suffix(".json").write_text(json.dumps([rank.exitcode for rank in ranks]))


def run(size, target, *args, prepare=None):
    """Every rank's exit code. `prepare` runs before they are forked, to import what all need."""
    meeting = Path(f"meeting-{uuid.uuid4().hex}").resolve()
    assert launch.run(_fork_ranks, size, meeting, target, args, prepare) == 0
    return json.loads(meeting.with_suffix(".json").read_text())


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


class Job:
    """`kind` is ddp or fsdp. Each rank takes its share of the same 48 rows a step."""

    def __init__(self, kind, batch_norm=True, dropout=0.0, **ddp):
        gc.freeze()  # a run searches the interpreter's objects, and need not see earlier jobs'
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.plain = self.model = toy.network(batch_norm=batch_norm, dropout=dropout)
        if kind == "fsdp":
            for module in self.plain:
                if isinstance(module, nn.Linear):
                    fully_shard(module)
            fully_shard(self.plain)
        else:  # small buckets, so that some are on their way when a backward pass fails
            self.model = DistributedDataParallel(self.plain, bucket_cap_mb=1e-4, **ddp)
        torch.manual_seed(self.rank)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01, foreach=kind == "fsdp")
        self.loss_fn = toy.loss_of(self.model)

    def wrap(self, run_dir, resume=False, **config):
        config = toy.QUIET | {"snapshots": {"every_steps": 5, "trust_after": 1}} | config
        self.pilot = autopilot.wrap(
            self.model, self.optimizer, config=config, run_dir=run_dir, resume=resume
        )
        return self.pilot

    def batch(self, step):
        return tuple(part[self.rank :: self.size] for part in toy.batch(step, 48))

    def train(self, steps, before=None):
        """`before(step, x, y)` plants faults, and may return another batch."""
        for step in self.pilot.batches(range(self.pilot.steps + 1, steps + 1)):
            batch = self.batch(step)
            self.pilot.step(self.loss_fn, (before and before(step, *batch)) or batch)

    def weights(self):
        return {name: whole(p) for name, p in self.plain.named_parameters()}

    def learned(self):
        state = self.optimizer.state.values()
        return {
            "weights": self.weights(),
            "optimizer": [{key: whole(value) for key, value in item.items()} for item in state],
        }

    def assert_agreement(self):
        """Returns the decisions, which every rank has taken alike on equal, finite weights."""
        mine = [(d.id, d.step, d.detector, d.actions) for d in self.pilot.decisions]
        weights = self.weights()
        for decisions, theirs in gather((mine, weights)):
            assert decisions == mine
            launch.assert_same_bits(theirs, weights)
        assert all(weight.isfinite().all() for weight in weights.values())
        if self.rank == 0:
            assert launch.verified(self.pilot.run_dir) == [decision[1:] for decision in mine]
        return self.pilot.decisions
