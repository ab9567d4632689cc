"""Prints docs/reference.md from the classes themselves. `make docs` writes it."""

import inspect

from pydantic import BaseModel

from autopilot.config.model import Checkpoints, Config, Snapshots
from autopilot.config.policy import CIRCUMSTANCES, Condition, Policy
from autopilot.config.trackers import MlflowSettings, WandbSettings
from autopilot.engine.registry import ACTIONS, DETECTORS


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def key_rows(model: type[BaseModel], prefix: str = "") -> list[str]:
    rows = []
    for name, field in model.model_fields.items():
        default = field.default
        if field.is_required():
            shown = "required"
        elif field.default_factory or default == ():
            shown = ""
        elif default is None or isinstance(default, bool):
            shown = {None: "`null`", True: "`true`", False: "`false`"}[default]
        else:
            shown = f"`{default:g}`" if isinstance(default, float) else f"`{default}`"
        key = prefix + (field.alias or name)
        rows.append(f"| `{key}` | {shown} | {one_line(field.description)} |")
    return rows


def key_table(rows: list[str]) -> str:
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows]) if rows else ""


def table(model: type[BaseModel]) -> str:
    return key_table(key_rows(model))


def built_in(registered: dict[str, type]) -> list[tuple[str, type]]:
    return sorted((n, c) for n, c in registered.items() if c.__module__.startswith("autopilot."))


def reference() -> str:
    parts = [
        "# Reference",
        "This page lists every config key, detector and action. [Policies](policies.md) shows how "
        "to use them.\n`make docs` generates this page from the code.",
        *("## Config", table(Config)),
        *("### `tracker.mlflow`", table(MlflowSettings)),
        *("### `tracker.wandb`", table(WandbSettings)),
        *("### `snapshots`", table(Snapshots)),
        *("### `checkpoint`", table(Checkpoints)),
        *("### A policy", table(Policy)),
        "Besides a detector's evidence and the measured metrics, `if` can test:",
        "\n".join(f"- `{name}`: {meaning}" for name, meaning in CIRCUMSTANCES.items()),
        *("### A condition", table(Condition)),
        "## Detectors",
        "A detector's settings go under `detectors: {NAME: {...}}`. A *window* is 20 consecutive "
        "values, and the run's\n*gain* is how far its loss has come down from the start. A "
        "policy's `if` can test the keys listed as evidence;\n[judgement](judgement.md) explains "
        "those that come from a test of the weights. The detectors of [mistakes](mistakes.md) "
        "have only `kind`.",
    ]
    for name, detector in built_in(DETECTORS):
        evidence = "Evidence: " + ", ".join(f"`{key}`" for key in detector.evidence) + "."
        fatal = " When its policies have reached their limits, the run ends." * detector.fatal
        parts += [f"### `{name}`", inspect.getdoc(detector)]
        if not detector.names_a_mistake:
            parts.append(evidence + fatal)
        parts.append(table(detector.Settings))
    actions = built_in(ACTIONS)
    effects = [f"| `{name}` | {one_line(inspect.getdoc(action))} |" for name, action in actions]
    parts += [
        "## Actions",
        "\n".join(["| Action | What it does |", "|---|---|", *effects]),
        "Some actions have keys. `name: value` sets the first, and `name: {...}` sets any.",
        key_table([row for name, action in actions for row in key_rows(action, f"{name}.")]),
    ]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(reference())
