"""Trains on several ranks. One of them meets a bad batch, and with --hang its loader sticks.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py [--fsdp]
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --max-restarts 1 \\
        examples/distributed.py --run-dir autopilot-runs/hung --hang
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import autopilot

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--run-dir", help="a run that is found there is resumed")
parser.add_argument("--fsdp", action="store_true", help="shard the model instead of copying it")
parser.add_argument("--hang", action="store_true", help="hang rank 1's loader on the first try")
parser.add_argument("--hang-seconds", type=float, default=10)
parser.add_argument("--tracker", default="auto")
arguments = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
first_try = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"


class Rows(TensorDataset):
    def __getitem__(self, index):
        if arguments.hang and first_try and rank == 1 and pilot.steps == 50:
            time.sleep(3600)
        return super().__getitem__(index)


torch.manual_seed(0)
x = torch.randn(2560, 16)
y = x[:, :4].argmax(1)
data = Rows(x[:2048], y[:2048])
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=64 // dist.get_world_size(), sampler=sampler)

model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
model = fully_shard(model) if arguments.fsdp else DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
config = {
    "tracker": arguments.tracker,
    "checkpoint": {"every_steps": 20},
    "detectors": {"hang": {"seconds": arguments.hang_seconds}},
    "policies": [{"when": "hang", "do": "restart"}],
}


def loss_fn(batch):
    return F.cross_entropy(model(batch[0]), batch[1])


with autopilot.wrap(
    model, optimizer, config=config, run_dir=arguments.run_dir, resume=bool(arguments.run_dir)
) as pilot:
    for epoch in range(pilot.epoch, 3):
        sampler.set_epoch(epoch)
        for batch in pilot.batches(loader):
            if rank == 1 and pilot.steps == 70:
                batch[0][0] = torch.nan
            pilot.step(loss_fn, batch)
        with torch.no_grad():
            pilot.observe(val_loss=loss_fn((x[2048:], y[2048:])))

if rank == 0:
    print(pilot.summary())
dist.destroy_process_group()
