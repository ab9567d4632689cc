"""Meets five faults on scikit-learn's digits, each without autopilot and then with it."""

import contextlib
import os
import pickle
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from ruamel.yaml import YAML
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

import autopilot

POLICIES = Path(__file__).resolve().parents[1] / "configs" / "headline.yaml"
OUTPUT = Path("demo-output")
STORE = f"sqlite:///{OUTPUT}/mlflow.db"
VALIDATE_EVERY = 25

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Scenario:
    """A healthy recipe, apart from the settings that a fault changes."""

    name: str
    story: str
    steps: int = 1000
    width: int = 128
    lr: float = 0.05
    batch_size: int = 32
    rows: int = 1440
    wrong_labels: int = 0
    clip_norm: float = 1.0
    nan_at: int | None = None
    free_mb: int | None = None
    corrupt_row: int | None = None


SCENARIOS = (
    Scenario("nan", "A weight turns NaN at step 400", nan_at=400),
    Scenario("stall", "The clip norm is 0.001, far too tight", clip_norm=0.001),
    Scenario(
        "overfitting",
        "300 images, 60 of them labelled at random",
        steps=2000,
        rows=300,
        wrong_labels=60,
    ),
    Scenario(
        "oom",
        "A batch needs more than the 80 MB that are free",
        steps=25,
        width=8192,
        batch_size=1440,
        free_mb=80,
    ),
    Scenario("corrupt", "The record of image 1203 is cut short", corrupt_row=1203),
)


class Records(Dataset[Batch]):
    """Each image and its label as bytes, as they would lie on a disk."""

    def __init__(self, images: Tensor, labels: Tensor, corrupt_row: int) -> None:
        rows = zip(images.tolist(), labels.tolist(), strict=True)
        self.records = [pickle.dumps(row) for row in rows]
        self.records[corrupt_row] = self.records[corrupt_row][:100]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Batch:
        image, label = pickle.loads(self.records[index])
        return torch.tensor(image), torch.tensor(label)


class Job:
    """One attempt at a scenario. Every attempt has the same weights, batches and fault."""

    def __init__(self, scenario: Scenario) -> None:
        torch.manual_seed(0)
        pixels, digits = load_digits(return_X_y=True)
        order = torch.randperm(len(digits))
        self.images = torch.tensor(pixels / 16, dtype=torch.float32)[order]
        self.labels = torch.tensor(digits)[order]
        self.labels[: scenario.wrong_labels].random_(10)
        self.scenario = scenario
        self.hidden = nn.Linear(64, scenario.width)
        self.model = nn.Sequential(self.hidden, nn.ReLU(), nn.Linear(scenario.width, 10))
        self.optimizer = torch.optim.SGD(self.model.parameters(), scenario.lr, momentum=0.9)

    def batches(self) -> Iterator[Batch]:
        if self.scenario.corrupt_row is not None:
            yield from self.loaded(self.scenario.corrupt_row)
            return
        for step in range(1, self.scenario.steps + 1):
            if step == self.scenario.nan_at:
                self.hidden.weight.detach()[0, 20] = torch.nan
            rows = torch.randperm(self.scenario.rows)[: self.scenario.batch_size]
            yield self.images[rows], self.labels[rows]

    def loaded(self, corrupt_row: int) -> DataLoader[Batch]:
        rows, size = self.scenario.rows, self.scenario.batch_size
        records = Records(self.images[:rows], self.labels[:rows], corrupt_row)
        return DataLoader(
            records, size, sampler=RandomSampler(records, False, size * self.scenario.steps)
        )

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        logits, labels = self.model(self.images[1440:]), self.labels[1440:]
        return {
            "val_loss": F.cross_entropy(logits, labels).item(),
            "val_accuracy": (logits.argmax(1) == labels).float().mean().item(),
        }

    def result(self) -> str:
        return "{val_loss:.2f}, {val_accuracy:.0%}".format(**self.validate())


@contextlib.contextmanager
def memory_limit(free_mb: int | None) -> Iterator[None]:
    """Caps the address space, so that torch's own allocator really fails."""
    if free_mb is None:
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    used = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (used + free_mb * 2**20, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def without_autopilot(scenario: Scenario) -> str:
    job = Job(scenario)
    step = 1
    try:
        with memory_limit(scenario.free_mb):
            for batch in job.batches():
                job.optimizer.zero_grad()
                job.loss(batch).backward()
                nn.utils.clip_grad_norm_(job.model.parameters(), scenario.clip_norm)
                job.optimizer.step()
                step += 1
    except (RuntimeError, pickle.UnpicklingError) as error:
        if isinstance(error, RuntimeError) and "allocate memory" not in str(error):
            raise
        return f"crashed at step {step}"
    return job.result()


def with_autopilot(scenario: Scenario) -> tuple[str, str]:
    """The result, and what autopilot did to get it."""
    job = Job(scenario)
    config = YAML(typ="safe").load(POLICIES) | {
        "clip_norm": scenario.clip_norm,
        "tracker": {"mlflow": {"uri": STORE, "experiment": "demo"}},
        "progress": "off",
    }
    folder = OUTPUT / scenario.name
    shutil.rmtree(folder, ignore_errors=True)  # the last demo's; MLflow keeps its copy
    pilot = autopilot.wrap(
        job.model, job.optimizer, config=config, run_dir=folder, total_steps=scenario.steps
    )
    with pilot, memory_limit(scenario.free_mb):
        for batch in pilot.batches(job.batches()):
            pilot.step(job.loss, batch)
            if pilot.steps % VALIDATE_EVERY == 0:
                pilot.observe(**job.validate())
    done = [", ".join(decision.actions) for decision in pilot.decisions if decision.intervention]
    counted = (f"{what} x{done.count(what)}".removesuffix(" x1") for what in dict.fromkeys(done))
    return job.result(), "; ".join(counted) or "nothing"


def prepare_output() -> str:
    """Returns the experiment's id. Left to itself, MLflow would keep artifacts in ./mlruns."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    OUTPUT.mkdir(exist_ok=True)
    client = MlflowClient(STORE)
    if found := client.get_experiment_by_name("demo"):
        return found.experiment_id
    return client.create_experiment("demo", (OUTPUT / "artifacts").resolve().as_uri())


def command(tool: str, *arguments: str) -> str:
    """A line that works from here, whether or not the environment is activated."""
    installed = Path(sys.executable).with_name(tool)
    return shlex.join([os.path.relpath(installed) if installed.exists() else tool, *arguments])


def main() -> None:
    torch.set_num_threads(1)  # the models are tiny, and new threads would not fit the memory limit
    experiment = prepare_output()
    console = Console(highlight=False)
    title = "Validation loss and accuracy of the final model"
    table = Table("Fault", "Without autopilot", "With autopilot", "What it did", title=title)
    replays = []
    for scenario in SCENARIOS:
        console.rule(f"{scenario.name}: {scenario.story}")
        if scenario.free_mb and sys.platform != "linux":
            table.add_row(scenario.name, "skipped", "skipped", "only Linux enforces RLIMIT_AS")
            continue
        table.add_row(scenario.name, without_autopilot(scenario), *with_autopilot(scenario))
        replays.append(command("autopilot", "replay", str(OUTPUT / scenario.name)))
    console.print("", table)
    print("\nTo see the runs in MLflow, start its server and open the link:")
    print(" ", command("mlflow", "ui", "--backend-store-uri", STORE))
    print(f"  http://127.0.0.1:5000/#/experiments/{experiment}/runs?workflowType=machine_learning")
    print("\nReplay a run's decisions and verify them:", *replays, sep="\n  ")


if __name__ == "__main__":
    main()
