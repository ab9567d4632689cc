"""Recognises the tables of Lightning, Ultralytics, timm and W&B by their column names."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from autopilot.history.readers import names
from autopilot.history.readers.source import HistoryError, quote_all


@dataclass
class TrainerFormat:
    """The tool that wrote a table, and how its columns are to be read."""

    name: str
    metrics: dict[str, str]  # the columns worth reading, each with its metric's name
    sums: dict[str, list[str]] = field(default_factory=dict)  # roles that are sums of columns


def recognise(
    format: str, columns: Collection[str], chosen: Mapping[str, list[str]]
) -> TrainerFormat:
    lower = {column.lower() for column in columns}
    metrics = {
        column: column
        for column in columns
        # Lightning logs `val_loss_step` against a count of validation batches, not the step.
        if not (
            names.words(column) & names.HELD_OUT
            and column.lower().endswith("_step")
            and f"{column[:-5].lower()}_epoch" in lower
        )
    }
    if format not in ("CSV", "TSV", "text table"):
        return TrainerFormat(format, metrics)
    prefixes = [names.words(column.rpartition(" - ")[0]) for column in columns]
    if any(prefix - names.TRAINING - names.HELD_OUT - {"loss"} for prefix in prefixes):
        return TrainerFormat("W&B export", _one_run(columns, chosen))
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


def _one_run(columns: Collection[str], chosen: Mapping[str, list[str]]) -> dict[str, str]:
    """Picks one run's columns from a W&B chart export, where they are named 'RUN - METRIC'."""
    split = {
        column: column.rpartition(" - ")
        for column in columns
        if not column.upper().endswith(("__MIN", "__MAX"))
    }
    runs = dict.fromkeys(run for run, _, _ in split.values() if run)
    named = {split[part][0] for parts in chosen.values() for part in parts if part in split} - {""}
    if len(runs) > 1 and not named:
        examples = [
            c for c, (run, _, metric) in split.items() if run and names.rank(metric, "loss")
        ]
        example = examples[0] if examples else f"{next(iter(runs))} - NAME"
        raise HistoryError(
            f"it holds several runs, {quote_all(runs)}: choose one, as in --column 'loss={example}'"
        )
    kept = {"", *(named or runs)}
    return {
        column: metric
        for column, (run, _, metric) in split.items()
        if run in kept and not (run and metric == "_step")
    }
