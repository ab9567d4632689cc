"""One small job in three styles, none of which knows of autopilot: `job.py loop|lightning|trainer`.

The loop saves and resumes by itself. The trainers save as they do by default, and never resume.
"""

import os
import sys
from pathlib import Path

import faults
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

EPOCHS = int(os.environ.get("EPOCHS", 6))
WIDTH = int(os.environ.get("WIDTH", 192))
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ROWS, BATCH, RATE = 640, 32, 1e-3
WORKERS = int(os.environ.get("WORKERS", 1))


class Points(Dataset):
    def __init__(self):
        self.inputs = torch.randn(ROWS, 16, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        inputs = self.inputs[index]
        return {"inputs": faults.read(index, inputs), "labels": inputs[:4].argmax()}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = [nn.Linear(16, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU()]
        self.layers = nn.Sequential(*hidden, nn.Dropout(0.1), nn.Linear(WIDTH, 4))

    def forward(self, inputs, labels):
        return {"loss": F.cross_entropy(self.layers(inputs), labels)}


def loop(network):
    if RANKS > 1:
        dist.init_process_group("gloo")
    optimizer, first, saved = torch.optim.AdamW(network.parameters(), RATE), 0, Path("own.pt")
    if saved.exists():
        state = torch.load(saved)
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["epoch"]
    model = nn.parallel.DistributedDataParallel(network) if RANKS > 1 else network
    sampler = DistributedSampler(Points(), RANKS, RANK)
    loader = DataLoader(sampler.dataset, BATCH, sampler=sampler, num_workers=WORKERS)
    for epoch in range(first, EPOCHS):
        torch.manual_seed(epoch * RANKS + RANK)
        sampler.set_epoch(epoch)
        for step, batch in enumerate(loader, epoch * len(loader)):
            faults.before_step(step)
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
        if RANK == 0:
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"epoch": epoch + 1}, "own.tmp")
            Path("own.tmp").replace(saved)


def lightning(network):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            faults.before_step(self.global_step)
            return self.network(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), RATE)

    trainer = lightning.Trainer(
        max_epochs=EPOCHS, accelerator="cpu", devices=RANKS, logger=False, enable_progress_bar=False
    )
    trainer.fit(Module(), DataLoader(Points(), BATCH, shuffle=True, num_workers=WORKERS))


def trainer(network):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Faults(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            faults.before_step(state.global_step)

    arguments = TrainingArguments(
        "output",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        learning_rate=RATE,
        dataloader_num_workers=WORKERS,
        use_cpu=True,
        ddp_backend="gloo" if RANKS > 1 else None,
        disable_tqdm=True,
    )
    Trainer(network, arguments, train_dataset=Points(), callbacks=[Faults()]).train()


if __name__ == "__main__":
    torch.manual_seed(0)
    network = Network()
    {"loop": loop, "lightning": lightning, "trainer": trainer}[sys.argv[1]](network)
    faults.after_training()
    if RANK == 0:
        torch.save(network.state_dict(), "final.pt")
    if dist.is_initialized():
        dist.destroy_process_group()
