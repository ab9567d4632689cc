"""What a step costs under each way of watching it, as a ratio to the bare loop.

    python -m benchmarks.overhead 1ms|batchnorm|tensors|100ms|1s [--rounds N] [--arms ...]
        [--beside CHECKOUT] [--cpu-time] [--calls]

Each arm has a process of its own, in which it takes turns with a bare loop on a copy of the model.
The processes take turns too, round by round. An arm's cost is the wall time of its turns plus the
CPU time of its other threads and its child processes, such as the helper that uploads to MLflow.

`wrap` is that call alone, and the `autopilot` arms also call `pilot.observe(loss=...)`. An arm with
`+clip` calls `clip_grad_norm_` in its loop, and is compared with a bare loop that does so too.
`step` leaves the whole step to `pilot.step`.

With `--beside`, autopilot's arms also run on another checkout. `--calls` times nothing: it lists
autopilot's calls in a healthy update.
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
import time
from collections import Counter
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def hooks_off() -> Iterator[None]:
    """The hooks on `backward` and the clip are process-wide, and must not slow the bare loop."""
    hooks = process_wide_hooks()
    listeners = hooks.listeners() if hooks else []
    for listener in listeners:
        hooks.unsubscribe(listener)
    yield
    for listener in listeners:
        hooks.subscribe(listener)


def seconds_of(step: Step, indices: range, clock: Callable[[], float]) -> float:
    began = clock()
    for index in indices:
        step(index)
    return clock() - began


def background_seconds() -> float:
    """The CPU time of the other threads, and of the child processes."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() - time.thread_time() + sum(sum(p.cpu_times()[:2]) for p in children)


def wait_for_tracker() -> None:
    """Waits for it to start up and create its store, which is no cost of a step."""
    for _ in range(30):
        before = background_seconds()
        time.sleep(3.5)  # a tracker polls every three seconds
        if background_seconds() - before < 0.2:
            return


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


def measure(job: str, arm: str, rounds: int, clock: Callable[[], float]) -> None:
    """In an arm's own process: waits for its turn before each round, and prints its row."""
    build, turn, _, warm_up = JOBS[job]
    torch.manual_seed(0)
    model, loss_of = build()
    watched = copy.deepcopy(model)
    # The hook on a model's call is on its class, and would slow the bare loop down.
    watched.__class__ = type(type(model).__name__, (type(model),), {})
    bare_turns, turns = [], []
    with contextlib.ExitStack() as stack:
        bare = make_step("bare+clip" if "+clip" in arm else "bare", model, loss_of, stack)
        seconds_of(bare, range(warm_up), clock)
        step = make_step(arm, watched, loss_of, stack)
        seconds_of(step, range(warm_up), clock)
        if arm.endswith(("+mlflow", "+wandb")):
            wait_for_tracker()
        before = background_seconds()
        for number in range(rounds):
            input(f"{YOUR_TURN}\n")
            indices = range(warm_up + number * turn, warm_up + (number + 1) * turn)
            if number % 2:  # whichever comes first finds the caches cold
                turns.append(seconds_of(step, indices, clock))
            with hooks_off():
                bare_turns.append(seconds_of(bare, indices, clock))
            if not number % 2:
                turns.append(seconds_of(step, indices, clock))
        input(f"{YOUR_TURN}\n")
        behind = (background_seconds() - before) / sum(bare_turns)
    ratios = [mine / theirs for mine, theirs in zip(turns, bare_turns, strict=True)]
    print(
        f"| {PACKAGE.parent} | {arm} | {1000 * sum(bare_turns) / rounds / turn:,.2f} "
        f"| {sum(turns) / sum(bare_turns) + behind:.3f} | {behind:.3f} "
        f"| {statistics.stdev(ratios) / math.sqrt(rounds):.3f} |"
    )


def start(checkout: Path, options: list[str]) -> subprocess.Popen[str]:
    """This command, on the autopilot of `checkout`."""
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, __file__, *sys.argv[1:], *options],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def wait_for(process: subprocess.Popen[str]) -> None:
    """Until it asks for its next turn."""
    assert process.stdout
    if not any(line.strip() == YOUR_TURN for line in process.stdout):
        sys.exit("the measurement of an arm failed")


def compare(arms: list[tuple[Path, str]], rounds: int) -> None:
    """Lets one arm's process work at a time."""
    processes = [start(checkout, ["--arm", arm]) for checkout, arm in arms]
    for process in processes:
        wait_for(process)
    for _ in range(rounds):
        for process in processes:
            print(file=process.stdin, flush=True)
            wait_for(process)
    time.sleep(3)  # for what is still queued
    print(
        "| Checkout | Arm | Bare step, ms | Ratio | Of which in the background | Standard error |"
    )
    print("|---|---|--:|--:|--:|--:|")
    for process in processes:
        print(process.communicate("\n")[0].splitlines()[-1])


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
    parser.add_argument("--arm", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ.update(
        WANDB_MODE="offline",
        WANDB_SILENT="true",
        WANDB_ERROR_REPORTING="false",
        MLFLOW_DISABLE_TELEMETRY="true",
    )
    torch.set_num_threads(1)
    rounds = arguments.rounds or JOBS[arguments.job][2]
    if not (arguments.arm or arguments.calls):
        arms = [(PACKAGE.parent, arm) for arm in arguments.arms]
        ours = [arm for arm in arguments.arms if not arm.startswith(("check", "arc"))]
        compare(arms + [(arguments.beside, arm) for arm in ours if arguments.beside], rounds)
        return
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.chdir(folder),
    ):
        if arguments.calls:
            print_calls(arguments.job, arguments.arms)
        else:
            clock = time.thread_time if arguments.cpu_time else time.perf_counter
            measure(arguments.job, arguments.arm, rounds, clock)


if __name__ == "__main__":
    main()
