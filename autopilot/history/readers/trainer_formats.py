"""Recognises the tables of Lightning, Ultralytics, timm and W&B by their column names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from autopilot.history.readers import names
from autopilot.history.readers.row_store import Row, RowStore

_WANDB_EXPORT = "W&B export"
_TABLES = ("CSV", "TSV", "text table")


@dataclass
class TrainerFormat:
    """The tool that wrote a table, and how its columns are to be read."""

    name: str
    metrics: dict[str, str]  # the columns worth reading, each with its metric's name
    sums: dict[str, list[str]] = field(default_factory=dict)  # roles that are sums of columns


def recognise(store: RowStore) -> TrainerFormat:
    format, columns = store.format, store.columns
    lower = {column.lower() for column in columns}
    metrics = {
        column: store.aliases.get(column, column)
        for column in columns
        # Lightning logs `val_loss_step` against a count of validation batches, not the step.
        if not (
            names.words(column) & names.HELD_OUT
            and column.lower().endswith("_step")
            and f"{column[:-5].lower()}_epoch" in lower
        )
    }
    if format not in _TABLES:
        return TrainerFormat(format, metrics)
    if any(names.words(column) == {"train", "box", "loss"} for column in columns):
        sums = {
            role: sorted(column for column in columns if names.words(column) > {side, "loss"})
            for role, side in (("loss", "train"), ("val_loss", "val"))
        }
        return TrainerFormat("Ultralytics results", metrics, sums)
    if {"epoch", "train_loss", "eval_top1"} <= lower:
        return TrainerFormat("timm summary", metrics)
    if {"epoch", "step"} <= lower and any(re.search(r"^lr-|_(step|epoch)$", c) for c in lower):
        return TrainerFormat("Lightning metrics", metrics)
    return TrainerFormat(format, metrics)


def split_wandb_export(store: RowStore, choices: Mapping[str, str]) -> dict[str, RowStore]:
    """Splits a W&B chart export, whose columns are named 'RUN - METRIC', into its runs.

    A `--column` choice that names a run keeps that run alone. Other tables are returned whole.
    """
    split = {column: column.rpartition(" - ") for column in store.columns}
    plain = names.PHASES | {"loss"}
    if store.format not in _TABLES or all(names.words(r) <= plain for r, _, _ in split.values()):
        return {"": store}
    owners = {
        column: run
        for column, (run, _, metric) in split.items()
        if not metric.upper().endswith(("__MIN", "__MAX")) and not (run and metric == "_step")
    }
    given = [" ".join(text.lower().split()) for text in choices.values()]
    wanted = {part.strip() for text in given for part in (text, *text.split("+"))}
    named = {run for column, run in owners.items() if run and column.lower() in wanted}
    if len(named) > 1:  # the user is joining their columns into one history
        owners = {column: min(named) if run in named else run for column, run in owners.items()}
    runs = [min(named)] if named else list(dict.fromkeys(filter(None, owners.values())))

    def by_run() -> Iterator[tuple[str, Row]]:
        for place, values in store.rows():
            parts: dict[str | None, dict[str, float]] = {}
            for column, value in values.items():
                parts.setdefault(owners.get(column), {})[column] = value
            for run in runs:
                if run in parts:
                    yield run, (place, parts.get("", {}) | parts[run])

    stores = store.partition(by_run())
    for run, part in stores.items():
        part.format = _WANDB_EXPORT
        part.columns = {c: store.columns[c] for c, owner in owners.items() if owner in ("", run)}
        part.aliases = {column: split[column][2] for column in part.columns}
    if len(stores) > 1:
        return {run: stores[run] for run in runs if run in stores}
    return {"": next(iter(stores.values()), store)}
