"""Runs each trainer on two ranks. The ranks are forked, so that the imports are paid for once."""

import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from tests.integrations import kit
from tests.integrations.kit import QUIET, Job


def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


class Sharded(kit.Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def sharded(trainer):
    def ruin(net, step):
        if step == 2:
            net.last.weight.data.to_local().fill_(torch.nan)

    settings = {"strategy": ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)}
    job = kit.overfitting(ranks=2, clip=1.0, after_step=ruin, settings=settings)
    callback = trainer.Callback(QUIET | {"defaults": "bold"}, "sharded")
    net = trainer.train(job, callback, module=Sharded)
    return {"decisions": kit.decided(callback.pilot), "val_loss": kit.validation_loss(net)}


def scenarios(trainer, rank):
    def run(name, job):
        callback = trainer.Callback(QUIET | {"defaults": "bold"}, name)
        net = trainer.train(job, callback)
        found[name] = {
            "weights": kit.weights(net).tolist(),
            "decisions": kit.decided(callback.pilot),
            "steps": trainer.steps,
            "val_loss": kit.validation_loss(net),
        }

    found = {}
    healthy = Job(8, 2, clip=0.3, validate_every=4, ranks=2)
    found["plain"] = {"weights": kit.weights(trainer.train(healthy)).tolist()}
    run("healthy", healthy)
    run("damaged", Job(12, ranks=2, after_step=kit.ruin_at(5 if rank else -1)))
    run("overfitting", kit.overfitting(ranks=2))
    if isinstance(trainer, kit.Lightning):
        found["sharded"] = sharded(trainer)
    try:
        run("oom", Job(ranks=2, prepare=lambda net: net.last.register_forward_hook(fail)))
    except torch.OutOfMemoryError as error:
        found["oom"] = str(error)
    Path(f"rank-{rank}.json").write_text(json.dumps(found))


def be_rank(name, rank, port):
    os.chdir(name)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID=name)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0")
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    scenarios(getattr(kit, name)(), rank)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        Path(name).mkdir()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=be_rank, args=(name, r, port), daemon=True) for r in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
        if any(process.exitcode != 0 for process in ranks):
            sys.exit(f"a rank of {name} failed or hung")
