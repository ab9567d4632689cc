"""A DDP script that knows nothing of autopilot. One rank's weights are damaged, and at the end
rank 0 alone logs a validation and fits a probe."""

import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import destroy_process_group
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import mse_loss
from torch.utils.tensorboard import SummaryWriter

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
plain = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = ZeroRedundancyOptimizer(plain.parameters(), torch.optim.Adam, lr=0.02)
model = nn.parallel.DistributedDataParallel(plain)
for step in range(120):
    if step == 60 and rank == 1:
        plain[0].weight.data[0, 0] = math.nan
    x = torch.randn(16, 8)
    optimizer.zero_grad()
    loss = mse_loss(model(x), x.sum(1, keepdim=True) / 3)
    loss.backward()
    optimizer.step()
if rank == 0:
    with SummaryWriter("events") as writer:
        writer.add_scalar("Loss/valid", loss, 120)
    probe = nn.Linear(8, 1)
    probe(x).sum().backward()
    torch.optim.SGD(probe.parameters(), lr=0.1).step()
torch.save({"weights": plain.state_dict(), "loss": loss.item()}, f"rank-{rank}.pt")
destroy_process_group()
