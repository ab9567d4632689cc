"""What a step costs under each way of watching it, as a ratio to the bare loop.

    python -m benchmarks.overhead 1ms|100ms|1s [--rounds N] [--arms ...]

The arms take turns within one process, each on its own copy of the model. An arm's cost is the wall
time of its turns plus the CPU time of the threads and child processes that it started.
"""

import argparse
import contextlib
import copy
import importlib.util
import math
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pydoc_data.topics import topics

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import autopilot

Loss = Callable[[nn.Module, int], Tensor]
Step = Callable[[int], None]


def perceptron() -> tuple[nn.Module, Loss]:
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    layers += [nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    inputs = torch.randn(512, 96, 64)
    labels = (inputs[..., :10] + torch.randn(512, 96, 10)).argmax(-1)
    return nn.Sequential(*layers), lambda m, i: F.cross_entropy(m(inputs[i % 512]), labels[i % 512])


def language_model(pretrained: bool) -> tuple[nn.Module, Loss]:
    import transformers

    text = " ".join(topics.values())
    if pretrained:
        name = "distilbert/distilgpt2"
        model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text[:200_000])["input_ids"]
        rows = 1
    else:
        config = transformers.GPT2Config(vocab_size=256, n_embd=128, n_layer=4, n_head=4)
        model, tokens, rows = transformers.GPT2LMHeadModel(config), list(text.encode()), 6
    data = torch.tensor(tokens[: len(tokens) // (rows * 128) * rows * 128]).view(-1, rows, 128)
    return model, lambda m, i: m(data[i % len(data)], labels=data[i % len(data)]).loss


# The model, steps in a turn, rounds, and steps of warm-up.
JOBS = {
    "1ms": (perceptron, 50, 300, 1000),
    "100ms": (lambda: language_model(False), 2, 100, 10),
    "1s": (lambda: language_model(True), 1, 30, 2),
}


def make_step(arm: str, model: nn.Module, loss_of: Loss, stack: contextlib.ExitStack) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    parameters = list(model.parameters())
    watch: Callable[[Tensor, int], object] = lambda loss, step: None  # noqa: E731
    log: Callable[[dict[str, float], int], object] = lambda metrics, step: None  # noqa: E731

    def check(loss: Tensor, step: int) -> None:
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]).item()
        if not math.isfinite(norm):
            optimizer.zero_grad()
        log({"loss": loss.item(), "grad_norm": norm}, step)

    if arm.startswith("check"):
        watch = check
    if arm == "check+mlflow":
        import mlflow

        mlflow.set_tracking_uri("sqlite:///by-hand.db")
        stack.enter_context(mlflow.start_run())
        log = lambda metrics, step: mlflow.log_metrics(metrics, step)  # noqa: E731
    elif arm == "check+wandb":
        import wandb

        run = stack.enter_context(wandb.init(reinit="create_new"))
        log = lambda metrics, step: run.log(metrics, step)  # noqa: E731
    elif arm == "arc":
        import arc

        controller = arc.Controller(model, optimizer)
        watch = lambda loss, step: controller.step(loss)  # noqa: E731
    elif arm.startswith("autopilot"):
        tracker = {
            "autopilot": "none",
            "autopilot+mlflow": {"mlflow": {"uri": "sqlite:///piloted.db", "join": False}},
            "autopilot+wandb": {"wandb": {"join": False}},
        }[arm]
        pilot = stack.enter_context(autopilot.wrap(model, optimizer, config={"tracker": tracker}))
        watch = lambda loss, step: pilot.observe(loss=loss)  # noqa: E731

    def step(index: int) -> None:
        optimizer.zero_grad()
        loss = loss_of(model, index)
        loss.backward()
        watch(loss, index)
        optimizer.step()

    return step


@dataclass
class Arm:
    step: Step
    threads: set[int] = field(default_factory=set)
    processes: set[psutil.Process] = field(default_factory=set)
    turns: list[float] = field(default_factory=list)

    def background_seconds(self) -> float:
        threads = [t for t in psutil.Process().threads() if t.id in self.threads]
        seconds = sum(thread.user_time + thread.system_time for thread in threads)
        return seconds + sum(sum(p.cpu_times()[:2]) for p in self.processes if p.is_running())


@contextlib.contextmanager
def owning(threads: set[int], processes: set[psutil.Process]) -> Iterator[None]:
    """Adds whatever is started inside the block."""
    before = set(threading.enumerate()), set(psutil.Process().children(recursive=True))
    yield
    threads |= {t.native_id for t in set(threading.enumerate()) - before[0] if t.native_id}
    processes |= set(psutil.Process().children(recursive=True)) - before[1]


def measure(job: str, names: list[str], rounds: int | None) -> None:
    build, turn, usual_rounds, warm_up = JOBS[job]
    torch.manual_seed(0)
    model, loss_of = build()
    arms: dict[str, Arm] = {}
    with contextlib.ExitStack() as stack:
        for name in names:
            threads: set[int] = set()
            processes: set[psutil.Process] = set()
            with owning(threads, processes):
                step = make_step(name, copy.deepcopy(model), loss_of, stack)
                for index in range(warm_up):
                    step(index)
                time.sleep(5 if "+" in name else 0)  # for its store to be created
            arms[name] = Arm(step, threads, processes)
        before = {name: arm.background_seconds() for name, arm in arms.items()}
        for number in range(rounds or usual_rounds):
            first = warm_up + number * turn
            shift = number % len(names)  # so that no arm always follows the same other
            for name in names[shift:] + names[:shift]:
                began = time.perf_counter()
                for index in range(first, first + turn):
                    arms[name].step(index)
                arms[name].turns.append(time.perf_counter() - began)
        time.sleep(3)  # for what is still queued
        behind = {name: arm.background_seconds() - before[name] for name, arm in arms.items()}
    bare = arms["bare"].turns
    print(
        f"\nBare step: {1000 * sum(bare) / len(bare) / turn:,.2f} ms, {len(bare) * turn} steps.\n"
    )
    print("| Arm | Ratio | Of which in the background | Standard error |\n|---|--:|--:|--:|")
    for name, arm in list(arms.items())[1:]:
        share = behind[name] / sum(bare)
        ratios = [mine / theirs for mine, theirs in zip(arm.turns, bare, strict=True)]
        error = statistics.stdev(ratios) / math.sqrt(len(ratios))
        print(f"| {name} | {sum(arm.turns) / sum(bare) + share:.3f} | {share:.3f} | {error:.3f} |")


def main() -> None:
    names = ["check", "check+mlflow", "check+wandb", "arc"][
        : 4 if importlib.util.find_spec("arc") else 3
    ]
    names += ["autopilot", "autopilot+mlflow", "autopilot+wandb"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--arms", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int)
    arguments = parser.parse_args()
    os.environ.update(
        WANDB_MODE="offline",
        WANDB_SILENT="true",
        WANDB_ERROR_REPORTING="false",
        MLFLOW_DISABLE_TELEMETRY="true",
    )
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.chdir(folder),
    ):
        measure(arguments.job, ["bare", *arguments.arms], arguments.rounds)


if __name__ == "__main__":
    main()
