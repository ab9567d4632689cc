"""The `autopilot` command. Each command imports what it needs only when it runs."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer

import autopilot
from autopilot.errors import AutopilotError

app = typer.Typer(
    help="Keeps PyTorch training runs alive, and explains what it did.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _import_all(modules: list[str] | None) -> None:
    """Imports the `--import` modules. Code that a journal names is never run."""
    for module in modules or ():
        sys.path.append(str(Path.cwd()))
        try:
            if module.endswith(".py"):
                runpy.run_path(module, run_name=Path(module).stem)
            else:
                importlib.import_module(module)
        except Exception as error:  # uncaught, it would exit with 1, which means "not verified"
            raise AutopilotError(f"--import {module}: {type(error).__name__}: {error}") from None


Run = Annotated[
    str,
    typer.Argument(metavar="RUN", help="A run folder, mlflow:RUN_ID or wandb:ENTITY/PROJECT/ID."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import",
        metavar="MODULE",
        callback=_import_all,
        help="A module or .py file that registers your own detectors and actions.",
    ),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(autopilot.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(
    "run", context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True}
)
def run_script(
    script: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SCRIPT [ARGS]...", help="A script or -m MODULE, then its own arguments."
        ),
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Use these policies.")] = None,
    run_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. By default a new one in autopilot-runs."),
    ] = None,
    restarts: Annotated[
        int, typer.Option(metavar="N", min=0, help="Start it again if it dies, up to N times.")
    ] = 0,
    resume_args: Annotated[
        str, typer.Option(metavar='"ARGS"', help="Add these arguments from the second start on.")
    ] = "",
) -> None:
    """Protect a training script without editing it."""
    from autopilot.integrations.script.command import launch

    launch(script or [], config, run_dir, restarts, resume_args)


@app.command()
def replay(
    run: Run,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show what these policies would decide.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Watch a live run.")] = False,
    as_json: Json = False,
    imports: Imports = None,
) -> None:
    """Explain a run's decisions, and verify them."""
    from autopilot.cli import replay_and_report

    raise typer.Exit(0 if replay_and_report.replay(run, config, follow, as_json) else 1)


@app.command("runs")
def list_runs(
    directory: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]", help="Where to look. By default autopilot-runs, else this folder."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """List every run under a folder, those in trouble first."""
    from autopilot.cli import run_table

    run_table.list_runs(directory, as_json)


@app.command()
def scan(
    history: Annotated[
        str,
        typer.Argument(
            metavar="HISTORY",
            help="A console log, a CSV, JSON or TensorBoard file, a folder such as mlruns, "
            "mlflow:RUN_ID or wandb:E/P/ID.",
        ),
    ],
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Use these policies.")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="ROLE=NAME", help="Choose a column, as in loss=train/ce."),
    ] = None,
    only: Annotated[
        str | None, typer.Option("--run", metavar="NAME", help="Of several runs, scan this one.")
    ] = None,
    as_json: Json = False,
    imports: Imports = None,
) -> None:
    """Try the detectors and policies on any past run."""
    from autopilot.cli import scanning

    scanning.scan(history, config, column or [], only, as_json)


@app.command()
def report(
    run: Run,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="The page to write.")
    ] = Path("report.html"),
) -> None:
    """Write a run as one self-contained HTML page."""
    from autopilot.cli import replay_and_report

    replay_and_report.report(run, output)


@app.command()
def steer(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The folder of a live run.")],
    actions: Annotated[
        list[str] | None,
        typer.Argument(metavar="ACTION...", help='As in YAML: stop, rollback, "scale_lr: 0.5".'),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Load this file's policies instead.")
    ] = None,
    trial: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Undo it if the run gets worse within N steps."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for the run.")
    ] = 120.0,
    as_json: Json = False,
    imports: Imports = None,
) -> None:
    """Change a live run, and wait for its answer."""
    from autopilot.cli import steering

    steering.steer(run, actions or [], config, trial, timeout, as_json)


@app.command()
def sync(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    uri: Annotated[
        str | None, typer.Option(help="MLflow's URI, where it needs credentials or has moved.")
    ] = None,
    tracker: Annotated[
        str | None, typer.Option(help="mlflow or wandb. By default, those that the run used.")
    ] = None,
) -> None:
    """Upload what the trackers are missing."""
    from autopilot import trackers

    print(*trackers.sync(run, uri, tracker), sep="\n")


@app.command()
def validate(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A policy file.")],
    as_json: Json = False,
    imports: Imports = None,
) -> None:
    """Check a policy file, and list the policies in force."""
    from autopilot.cli import configs

    configs.validate(file, as_json)


@app.command()
def init(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write.")] = Path(
        "policies.yaml"
    ),
    force: Annotated[bool, typer.Option("--force", help="Replace it if it exists.")] = False,
) -> None:
    """Write a commented policy file to start from."""
    from autopilot.cli import configs

    configs.init(file, force)


@app.command()
def schema(imports: Imports = None) -> None:
    """Print the JSON Schema of a policy file."""
    from autopilot.cli import support
    from autopilot.config.schema import json_schema

    support.print_json(json_schema())


def main() -> None:
    try:
        app(prog_name="autopilot")
    except (AutopilotError, OSError) as error:
        # Later lines are indented, so that a newline in the input cannot forge a message.
        message = str(AutopilotError(str(error))).replace("\n", "\n  ")
        print(f"autopilot: error: {message}", file=sys.stderr)
        sys.exit(2)
