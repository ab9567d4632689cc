"""What a step costs under each way of watching it, as a ratio to the bare loop.

    python -m benchmarks.overhead 1ms|batchnorm|tensors|100ms|1s [--rounds N] [--arms ...]
        [--beside CHECKOUT] [--cpu-time] [--calls]

The arms take turns within one process, each on its own copy of the model. An arm's cost is the wall
time of its turns plus the CPU time of the threads and child processes that it started, such as
the helper that uploads to MLflow.

`wrap` is that call alone, and the `autopilot` arms also call `pilot.observe(loss=...)`. An arm with
`+clip` calls `clip_grad_norm_` in its loop, and is compared with a bare loop that does so too.
`step` leaves the whole step to `pilot.step`.

With `--beside`, a second process runs the same arms on another checkout's autopilot, and the two
take turns round by round. `--calls` times nothing: it lists autopilot's calls in a healthy update.
"""

import argparse
import contextlib
import copy
import importlib.util
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from types import FrameType
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import autopilot

Loss = Callable[[nn.Module, int], Tensor]
Step = Callable[[int], object]

PACKAGE = Path(autopilot.__file__).parent
YOUR_TURN = "your turn"
TRACED_STEPS = 41


def classification(width: int) -> Loss:
    inputs = torch.randn(512, 96, width)
    labels = (inputs[..., :10] + torch.randn(512, 96, 10)).argmax(-1)
    return lambda model, i: F.cross_entropy(model(inputs[i % 512]), labels[i % 512])


def perceptron(batch_norm: bool = False) -> tuple[nn.Module, Loss]:
    layers: list[nn.Module] = []
    for width in (64, 128, 128):
        layers += [nn.Linear(width, 128), *[nn.BatchNorm1d(128)] * batch_norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(128, 10)), classification(64)


class Ensemble(nn.ModuleList):
    """The mean of many small layers, so that the work on each tensor is as little as can be."""

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([layer(inputs) for layer in self]).mean(0)


def ensemble(tensors: int) -> tuple[nn.Module, Loss]:
    return Ensemble(nn.Linear(16, 10) for _ in range(tensors // 2)), classification(16)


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
    "batchnorm": (lambda: perceptron(batch_norm=True), 50, 100, 1000),
    "tensors": (lambda: ensemble(20_000), 1, 20, 44),
    "100ms": (lambda: language_model(False), 2, 60, 44),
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
    elif arm.startswith("wrap"):
        stack.enter_context(autopilot.wrap(model, optimizer, config={"tracker": "none"}))
    elif arm == "step":
        rows = torch.zeros(96)  # stands for the batch, which `loss_of` looks up itself
        pilot = stack.enter_context(autopilot.wrap(model, optimizer, config={"tracker": "none"}))
        return lambda index: pilot.step(lambda batch: loss_of(model, index), rows)
    clips = "+clip" in arm

    def step(index: int) -> None:
        optimizer.zero_grad()
        loss = loss_of(model, index)
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        watch(loss, index)
        optimizer.step()

    return step


def process_wide_hooks() -> Any:
    """The module that holds them, which has not the same name in every checkout."""
    names = (name for name in list(sys.modules) if name.startswith("autopilot."))
    found = (sys.modules[name] for name in names if "listeners" in vars(sys.modules[name]))
    return next(found, None)


@dataclass
class Arm:
    step: Step
    threads: set[int] = field(default_factory=set)
    processes: set[psutil.Process] = field(default_factory=set)
    turns: list[float] = field(default_factory=list)
    listeners: list[Any] = field(default_factory=list)

    def take_turn(self, steps: range, clock: Callable[[], float] = time.perf_counter) -> float:
        """Returns its seconds. The hooks on `backward` and the clip are on only meanwhile.

        They are process-wide, so they would otherwise slow the other arms down.
        """
        loop_hooks = process_wide_hooks()
        for listener in self.listeners:
            loop_hooks.subscribe(listener)
        began = clock()
        for index in steps:
            self.step(index)
        seconds = clock() - began
        self.listeners = loop_hooks.listeners() if loop_hooks else []
        for listener in self.listeners:
            loop_hooks.unsubscribe(listener)
        return seconds

    def wait_until_quiet(self) -> None:
        """Waits for a tracker to start up and create its store, which is no cost of a step."""
        for _ in range(30):
            before = self.background_seconds()
            time.sleep(3.5)  # a tracker polls every three seconds
            if self.background_seconds() - before < 0.2:
                return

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


def calls_in(step: Step, index: int) -> list[tuple[str, str]]:
    """The file and the name of each of autopilot's functions that one step calls."""
    calls = []

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and (path := Path(frame.f_code.co_filename)).is_relative_to(PACKAGE):
            calls.append((str(path.relative_to(PACKAGE)), frame.f_code.co_qualname))

    sys.setprofile(note)
    try:
        step(index)
    finally:
        sys.setprofile(None)
    return calls


def print_calls(job: str, names: list[str]) -> None:
    """For each arm, those of the median step, which takes no snapshot and no sample of memory."""
    build, _, _, warm_up = JOBS[job]
    for name in names:
        torch.manual_seed(0)
        with contextlib.ExitStack() as stack:
            step = make_step(name, *build(), stack)
            for index in range(warm_up):
                step(index)
            traced = [calls_in(step, warm_up + index) for index in range(TRACED_STEPS)]
        calls = sorted(traced, key=len)[TRACED_STEPS // 2]
        files = Counter(file for file, _ in calls)
        print(f"\n{PACKAGE.parent}, {name}: {len(calls)} calls in {len(files)} files")
        for file, count in files.most_common():
            functions = dict.fromkeys(function for own, function in calls if own == file)
            print(f"{count:5} {file}: {', '.join(functions)}")


def measure(
    job: str, names: list[str], rounds: int | None, clock: Callable[[], float]
) -> Iterator[None]:
    """Yields before each round and at the end of the last, when another process may take a turn."""
    build, turn, usual_rounds, warm_up = JOBS[job]
    torch.manual_seed(0)
    model, loss_of = build()
    arms: dict[str, Arm] = {}
    with contextlib.ExitStack() as stack:
        for name in names:
            threads: set[int] = set()
            processes: set[psutil.Process] = set()
            with owning(threads, processes):
                own = copy.deepcopy(model)
                # The hook on a model's call is on its class, and would slow the other arms down.
                own.__class__ = type(type(model).__name__, (type(model),), {})
                step = make_step(name, own, loss_of, stack)
                arms[name] = Arm(step, threads, processes)
                arms[name].take_turn(range(warm_up // 2))
        # An arm takes the later ones' tensors for a new copy of its model, and searches for it.
        for name, arm in arms.items():
            with owning(arm.threads, arm.processes):
                arm.take_turn(range(warm_up // 2, warm_up))
                if name.endswith(("+mlflow", "+wandb")):
                    arm.wait_until_quiet()
        before = {name: arm.background_seconds() for name, arm in arms.items()}
        for number in range(rounds or usual_rounds):
            yield
            first = warm_up + number * turn
            shift = number % len(names)  # so that no arm always follows the same other
            for name in names[shift:] + names[:shift]:
                arms[name].turns.append(arms[name].take_turn(range(first, first + turn), clock))
        yield
        time.sleep(3)  # for what is still queued
        behind = {name: arm.background_seconds() - before[name] for name, arm in arms.items()}
    bare = arms["bare"].turns
    print(
        f"\n{PACKAGE.parent}. Bare step: {1000 * sum(bare) / len(bare) / turn:,.2f} ms, "
        f"{len(bare) * turn} steps.\n"
    )
    print("| Arm | Ratio | Of which in the background | Standard error |\n|---|--:|--:|--:|")
    for name, arm in arms.items():
        if name.startswith("bare"):
            continue
        bare = arms["bare+clip" if "+clip" in name else "bare"].turns
        share = behind[name] / sum(bare)
        ratios = [mine / theirs for mine, theirs in zip(arm.turns, bare, strict=True)]
        error = statistics.stdev(ratios) / math.sqrt(len(ratios))
        print(f"| {name} | {sum(arm.turns) / sum(bare) + share:.3f} | {share:.3f} | {error:.3f} |")


def take_turns_with(checkout: Path, rounds: Iterator[None]) -> None:
    """Runs this command on `checkout` too. Only one of the two processes works at a time."""
    command = [sys.executable, __file__, *sys.argv[1:], "--follow"]
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as other:
        assert other.stdin and other.stdout
        for line in other.stdout:
            if line.strip() == YOUR_TURN:
                next(rounds)
                print(file=other.stdin, flush=True)
            else:
                print(line, end="")
    if other.returncode:
        sys.exit(f"the measurement of {checkout} failed")


def main() -> None:
    names = ["check", "check+mlflow", "check+wandb", "arc"][
        : 4 if importlib.util.find_spec("arc") else 3
    ]
    names += ["wrap", "wrap+clip", "step", "autopilot", "autopilot+mlflow", "autopilot+wandb"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--arms", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--beside", type=lambda path: Path(path).resolve(), metavar="CHECKOUT")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--calls", action="store_true")
    parser.add_argument("--follow", action="store_true", help=argparse.SUPPRESS)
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
        bare = ["bare", "bare+clip"] if "wrap+clip" in arguments.arms else ["bare"]
        clock = time.thread_time if arguments.cpu_time else time.perf_counter
        rounds = measure(arguments.job, [*bare, *arguments.arms], arguments.rounds, clock)
        if arguments.beside and not arguments.follow:
            take_turns_with(arguments.beside, rounds)
        if arguments.calls:
            print_calls(arguments.job, arguments.arms)
            return
        for _ in rounds:
            if arguments.follow:
                input(f"{YOUR_TURN}\n")


if __name__ == "__main__":
    main()
