"""The training scripts behind the stored samples. They use only the released public API.

The release ran each job up to `stored`, and that run folder is the sample. The tests run the same
job on a copy, as a user would after an upgrade. Do not change a model or its data.
"""

import json
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import autopilot
from tests import toy

QUIET = {"tracker": "none", "progress": "off", "report": False}
CHECKPOINTS = {"checkpoint": {"every_steps": 1000, "keep": 1}}  # so that `close` writes one
CUT_FOR_GOOD = {"policies": {"when": "nan", "do": ["rollback", {"scale_lr": 0.25}]}}
RATE = 0.01


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))


def batch(step, rows=32):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(rows, 8, generator=generator)
    return x, (x[:, :3] + 0.3 * torch.randn(rows, 3, generator=generator)).argmax(1)


def flat_weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([p.detach().flatten() for p in whole]).tolist()


def journal_lines(run_dir):
    return [json.loads(line) for line in Path(run_dir, "decisions.jsonl").read_bytes().splitlines()]


def logged(run_dir, name):
    """A metric at each step since the latest resume."""
    values = []
    for line in journal_lines(run_dir):
        if line["type"] == "start":
            values = []
        elif line.get("kind") == "step":
            values.append(line["metrics"].get(name))
    return values


class SampleCounter(autopilot.Detector):
    """Reports now and then, with the state that it has built up."""

    class Settings(autopilot.Detector.Settings):
        every: int = 10

    name = "sample_counter"
    evidence = ("count",)

    def reset(self):
        self.count = 0
        self.recent = deque(maxlen=30)
        self.by_parity = {"odd": 0, "even": 0}

    def check(self, seen):
        self.count += 1
        self.recent.append(seen.step)
        self.by_parity["odd" if seen.step % 2 else "even"] += 1
        if self.count % self.settings.every:
            return None
        state = {"count": self.count, "oldest": self.recent[0], "odd": self.by_parity["odd"]}
        return self.found(seen, f"{self.count} steps were counted", **state)


def nan_weight(at):
    def fault(step, model, optimizer, x, y):
        if step == at:
            weight = model[0].weight.data
            (weight.to_local() if hasattr(weight, "to_local") else weight)[0, 0] = torch.nan

    return fault


def reversed_head(step, model, optimizer, x, y):
    if step == 149:
        toy.damage(optimizer, lambda: model[-1].weight.mul_(-3))


def leaping_rate(step, model, optimizer, x, y):
    optimizer.param_groups[0]["lr"] = 1000 * RATE if step >= 100 else RATE


def changed_labels(step, model, optimizer, x, y):
    return (x, (y + 1) % 3) if step >= 150 else None


@dataclass
class Job:
    """A plain loop. `fault(step, model, optimizer, x, y)` may return another batch."""

    stored: int
    config: dict = field(default_factory=dict)
    fault: object = None
    optimizer: str = "Adam"
    most_rows: int = 32  # a larger forward pass runs out of memory
    sharded: bool = False
    own_checkpoint: bool = False  # the script saves `pilot.state_dict()` beside its weights

    def run(self, until):
        """Starts or resumes ./run, and returns what a user could see of the run."""
        model, rows_seen = network(), []
        ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
        if ranks > 1:
            from torch.distributed.fsdp import fully_shard

            fully_shard(model)
        optimizer = getattr(torch.optim, self.optimizer)(model.parameters(), RATE)

        def loss_fn(part):
            rows_seen.append(len(part[0]))
            if len(part[0]) > self.most_rows:
                torch.empty(1 << 60, dtype=torch.uint8)
            return F.cross_entropy(model(part[0]), part[1])

        config = QUIET | CHECKPOINTS | self.config
        with autopilot.wrap(model, optimizer, config=config, run_dir="run", resume=True) as pilot:
            own = {"model": model, "optimizer": optimizer, "autopilot": pilot}
            if self.own_checkpoint and Path("own.pt").exists():
                for name, state in torch.load("own.pt", weights_only=True).items():
                    own[name].load_state_dict(state)
            resumed_at, resumed = pilot.steps, flat_weights(model)
            for step in pilot.batches(range(pilot.steps + 1, until + 1)):
                x, y = batch(step)
                x, y = (self.fault and self.fault(step, model, optimizer, x, y)) or (x, y)
                pilot.step(loss_fn, (x[rank::ranks], y[rank::ranks]))
            if self.own_checkpoint:
                torch.save({name: part.state_dict() for name, part in own.items()}, "own.pt")
        return seen_by_user(pilot, model) | {
            "resumed_at": resumed_at,
            "resumed_weights": resumed,
            "most_rows": max(rows_seen),
        }


def seen_by_user(pilot, model):
    weights = flat_weights(model)
    if dist.is_initialized():
        dist.barrier()  # rank 0 has closed the journal
    return {
        "steps": pilot.steps,
        "weights": weights,
        "decisions": [[d.step, d.detector, d.actions, d.outcome] for d in pilot.decisions],
        "last_evidence": pilot.decisions[-1].evidence if pilot.decisions else None,
        "lr": logged(pilot.run_dir, "lr"),
        "clip_norm": logged(pilot.run_dir, "clip_norm"),
    }


def _one_rank(rank, name, until):
    dist.init_process_group(
        "gloo", init_method=Path("meeting").absolute().as_uri(), rank=rank, world_size=2
    )
    seen = JOBS[name].run(until)
    if rank == 0:
        Path("seen.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


def run_on_two_ranks(name, until, entry=_one_rank, start_method="spawn"):
    torch.multiprocessing.start_processes(entry, (name, until), 2, start_method=start_method)
    seen = json.loads(Path("seen.json").read_text())
    Path("seen.json").unlink()
    Path("meeting").unlink(missing_ok=True)
    return seen


_REGULARISE = [{"scale_weight_decay": 50}, {"scale_lr": {"factor": 0.5, "give_back": 30}}]

JOBS = {
    "finite_spike": Job(230, fault=reversed_head),
    "open_trial": Job(75, fault=nan_weight(70)),
    "failing_trial": Job(165, fault=changed_labels),
    "permanent_cut": Job(130, CUT_FOR_GOOD, nan_weight(40)),
    "cancelled_jump": Job(130, fault=leaping_rate),
    "halved_batch": Job(20, most_rows=8),
    "raised_clip": Job(130, {"clip_norm": 1e-4}, optimizer="SGD"),
    "weight_decay": Job(
        20,
        {"policies": {"when": {"metric": "loss", "above": 0}, "do": _REGULARISE, "limit": 1}},
        optimizer="AdamW",
    ),
    "own_detector": Job(
        47,
        {
            "policies": {"when": "sample_counter", "do": "alert"},
            "detectors": {"sample_counter": {"every": 25}},
        },
    ),
    "policy_trial": Job(
        115,
        {
            "policies": {
                "when": {"metric": "loss", "above": 0, "after_step": 100},
                "do": {"scale_lr": 0.5},
                "limit": 1,
                "trial": 40,
            }
        },
    ),
    "own_checkpoint": Job(
        130, CUT_FOR_GOOD | {"checkpoint": False}, nan_weight(40), most_rows=16, own_checkpoint=True
    ),
    "sharded": Job(60, CUT_FOR_GOOD, nan_weight(40), sharded=True),
    "trackers": Job(
        30,
        {"tracker": {"mlflow": {"uri": "sqlite:///mlflow.db"}, "wandb": {"mode": "offline"}}},
        nan_weight(20),
    ),
}
