"""Runs each trainer on two ranks. The ranks are forked, so that the imports are paid for once."""

import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import torch

from tests.integrations import kit
from tests.integrations.kit import QUIET, Job


def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def scenarios(trainer, rank):
    def run(name, job):
        callback = trainer.Callback(QUIET, name)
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
