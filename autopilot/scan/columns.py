"""Keeps a history's rows, and decides which column is the loss, the step, the rate and so on."""

import copy
import difflib
import marshal
import math
import os
import re
import shlex
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from autopilot.records import MEASURED
from autopilot.scan import names
from autopilot.scan.source import MAX_COLUMNS, Cells, HistoryError, Source, is_ambiguous, quote_all

_CHUNK_CELLS = 20_000
_PHASE_COLUMNS = frozenset({"phase", "split", "mode", "stage", "set", "subset", "type", "event"})
_RUN_COLUMNS = frozenset(
    {"run", "run_id", "run_name", "run id", "run_uuid", "experiment", "trial", "fold", "seed"}
)
_RUN_INDEX = "\0run"  # a row's index into the run labels, under a name that no column has

Row = tuple[int, dict[str, float]]  # its place in the source, and its numbers

_WANDB_EXPORT = "W&B export"
_TABLES = ("CSV", "TSV", "text table")


@dataclass(slots=True)
class ColumnStats:
    """What one column holds: how many numbers, whether they vary, and any text."""

    count: int = 0  # of numbers
    fingerprint: int = 0  # equal for columns that hold the same series
    first: float = 0.0
    varies: bool = False
    nulls: int = 0
    text: tuple[int, str] | None = None  # the first cell that is no number, and its place

    @property
    def ambiguous(self) -> bool:
        return self.text is not None and is_ambiguous(self.text[1])


class RowStore:
    """The numeric rows of a source, which is read once. They can be reread in either order."""

    def __init__(self, source: Source) -> None:
        self.format, self.unit, self.aliases = source.format, source.unit, source.aliases
        self.chronological, self.namesakes = source.chronological, source.namesakes
        self.columns: dict[str, ColumnStats] = {}
        self._run_columns: list[str] = []
        self._run_labels: dict[str, int] = {}
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._parent: RowStore | None = None  # keeps the file open for a part of another store
        rows = ((place, self._add_row(place, cells)) for place, cells in source.entries)
        self._chunks = self._write(("", row) for row in rows if row[1]).get("", [])

    def rows(self, backwards: bool = False) -> Iterator[Row]:
        direction = -1 if backwards else 1
        for start, length in self._chunks[::direction]:
            self._file.seek(start)
            yield from marshal.loads(self._file.read(length))[::direction]

    def partition(self, rows: Iterable[tuple[str, Row]]) -> dict[str, "RowStore"]:
        """Makes a store for each key, in one pass. They share this one's file and statistics."""
        parts = {}
        for key, chunks in self._write(rows).items():
            part = parts[key] = copy.copy(self)
            part._chunks, part._parent, part._run_labels = chunks, self, {}
        return parts

    def split_by_run(self) -> dict[str, "RowStore"]:
        """Splits the rows by a column such as `run` or `fold`, if one labels several runs."""
        labels = list(self._run_labels)
        rows = max((self.columns[name].count for name in self.columns), default=0)
        if not 1 < len(labels) <= rows / 2:  # a seed for each step labels no run
            return {}

        def labelled() -> Iterator[tuple[str, Row]]:
            index = 0.0
            for place, values in self.rows():
                index = values.pop(_RUN_INDEX, index)
                yield labels[int(index)], (place, values)

        return self.partition(labelled())

    def _write(self, rows: Iterable[tuple[str, Row]]) -> dict[str, list[tuple[int, int]]]:
        """Appends rows to the file, and returns each key's chunks as an offset and a length."""
        chunks: dict[str, list[tuple[int, int]]] = {}
        waiting: dict[str, list[Row]] = {}

        def flush() -> None:
            for key, chunk in waiting.items():
                start = self._file.seek(0, os.SEEK_END)
                chunks.setdefault(key, []).append((start, self._file.write(marshal.dumps(chunk))))
            waiting.clear()

        size = 0
        for key, row in rows:
            waiting.setdefault(key, []).append(row)
            if (size := size + len(row[1])) > _CHUNK_CELLS:
                flush()
                size = 0
        flush()
        return chunks

    def _add_row(self, place: int, cells: Cells) -> dict[str, float]:
        if str in map(type, cells.values()):
            cells = self._pivot(cells)
        values = {}
        for name, value in cells.items():
            if (column := self.columns.get(name)) is None:
                column = self.columns[name] = ColumnStats()
                if name.lower() in _RUN_COLUMNS:
                    self._run_columns.append(name)
                if len(self.columns) > MAX_COLUMNS:
                    raise HistoryError(f"it is over the limit of {MAX_COLUMNS:,} columns")
            if isinstance(value, float):
                values[name] = value
                if not column.count:
                    column.first = value
                elif value != column.first:
                    column.varies = True
                column.count += 1
                column.fingerprint = hash((column.fingerprint, 0 if math.isnan(value) else value))
            elif value is None:
                column.nulls += 1
            elif column.text is None:
                column.text = (place, value)
        if values and (labels := [(n, cells[n]) for n in self._run_columns if n in cells]):
            label = ", ".join(
                v if isinstance(v, str) else f"{n} {v:.15g}" for n, v in labels if v is not None
            )
            values[_RUN_INDEX] = float(self._run_labels.setdefault(label, len(self._run_labels)))
        return values

    def _pivot(self, cells: Cells) -> Cells:
        """Moves labels into names: `key=loss, value=2` gives `loss`, `split=val` a prefix."""
        for name, label in list(cells.items()):
            if isinstance(label, str) and name.lower() in names.METRIC_COLUMNS:
                cells = {label if k.lower() == "value" else k: v for k, v in cells.items()}
        for name, label in cells.items():
            marks_phase = isinstance(label, str) and name.lower() in _PHASE_COLUMNS
            if marks_phase and (phase := names.words(str(label)) & names.HELD_OUT):
                return {names.in_phase(key, min(phase)): value for key, value in cells.items()}
        return cells


@dataclass
class TrainerFormat:
    """The tool that wrote a table, and how its columns are to be read."""

    name: str
    metrics: dict[str, str]  # the columns worth reading, each with its metric's name
    sums: dict[str, list[str]] = field(default_factory=dict)  # roles that are sums of columns


def _recognise(store: RowStore) -> TrainerFormat:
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
        # Ultralytics prints the parts of its loss as `box_loss` and so on, and YOLOv5 as `box`.
        is_yolo = "gpu_mem" in lower and lower & {"box", "box_loss"}
        parts = [c for c in columns if c.endswith("_loss") or c in ("box", "obj", "cls")]
        return TrainerFormat(format, metrics, {"loss": parts} if is_yolo else {})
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


@dataclass
class ColumnRoles:
    """The columns chosen for each role, and the metric name under which each column is read."""

    format: str
    roles: dict[str, list[str]]  # each role's column, or several columns to sum
    epoch: str | None
    metrics: dict[str, str]  # column name to metric name, for columns that are not summed
    adversarial: bool  # it has the two losses of a GAN

    @property
    def loss_column(self) -> str:
        """The training loss, or else the validation loss. Each row that has it is one step."""
        return (self.roles.get("loss") or self.roles["val_loss"])[0]


def choose_columns(store: RowStore, choices: Mapping[str, str], notes: list[str]) -> ColumnRoles:
    """Applies the `--column` choices, and fills the other roles by the columns' names."""
    if not any(column.count or column.text for column in store.columns.values()):
        raise HistoryError("it holds no logged values")
    chosen = {
        _role_or_metric(name): _find_columns(name, given, store) for name, given in choices.items()
    }
    for name in chosen.keys() - {*names.ROLES, *MEASURED, "epoch"}:
        for near in difflib.get_close_matches(name, names.ROLES, 1, 0.8):
            notes.append(f"{name!r} is not a role, so it names a metric. Did you mean {near!r}?")
    uses = Counter(parts[0] for parts in chosen.values() if len(parts) == 1)
    if twice := [column for column, count in uses.items() if count > 1]:
        raise HistoryError(f"--column gives {quote_all(twice)} more than one name; give it one")
    trainer = _recognise(store)
    generators = names.generator_losses(trainer.metrics.values())
    for role in ("loss", "val_loss", "step", "epoch", "grad_norm", "lr", "loss_scale"):
        if role not in chosen:
            taken = {part for parts in chosen.values() for part in parts}
            free = {c: name for c, name in trainer.metrics.items() if c not in taken}
            if parts := trainer.sums.get(role) or _best_column(role, free, chosen, store, notes):
                chosen[role] = parts
    if not chosen.keys() & {"loss", "val_loss"}:
        found = quote_all(store.aliases.get(column, column) for column in store.columns)
        raise HistoryError(
            f"found no loss or validation loss among its columns: {found}. "
            "Name one with --column loss=NAME or --column val_loss=NAME"
        )
    for name, parts in chosen.items():
        for part in parts:
            _require_numbers(name, part, store, notes)
    if unclear := [c for c, stats in store.columns.items() if stats.ambiguous]:
        notes.append(f"Left out values like 1,234 in {quote_all(unclear)}: they read two ways.")
    roles = {role: chosen[role] for role in names.ROLES if role in chosen}
    epoch = chosen.get("epoch", [None])[0]
    return ColumnRoles(trainer.name, roles, epoch, _metric_names(trainer, chosen), bool(generators))


def _role_or_metric(name: str) -> str:
    name = name.strip()
    if not name:
        raise HistoryError("--column needs a name before the '=', as in --column loss=NAME")
    role = name.lower().replace("-", "_")
    return role if role in names.ROLES else name


def _find_columns(name: str, given: str, store: RowStore) -> list[str]:
    def find(wanted: str) -> str | None:
        if wanted in store.columns:
            return wanted
        folded = " ".join(wanted.lower().split())
        same = [c for c in store.columns if folded in (c.lower(), store.aliases.get(c, c).lower())]
        return same[0] if len(same) == 1 else None

    summable = _role_or_metric(name) in ("loss", "val_loss") and not find(given)
    parts = []
    for wanted in given.split("+") if summable else [given]:
        if (column := find(wanted)) is None:
            by_lower = {column.lower(): column for column in store.columns}
            near = difflib.get_close_matches(wanted.strip().lower(), by_lower, 1)
            hint = f" Did you mean {by_lower[near[0]]!r}?" if near else ""
            raise HistoryError(
                f"--column {name}={given}: no column {wanted.strip()!r} holds a value.{hint} "
                f"Its columns are {quote_all(store.columns)}"
            )
        parts.append(column)
    return parts


def _best_column(
    role: str,
    free: dict[str, str],
    chosen: dict[str, list[str]],
    store: RowStore,
    notes: list[str],
) -> list[str]:
    loss_column = chosen.get("loss") or chosen.get("val_loss")
    ranks = {}
    for column, name in free.items():
        stats = store.columns[column]
        if (fit := names.rank(name, role)) is None:
            continue
        if not (stats.count or stats.ambiguous or (stats.text and name.lower() == role != "epoch")):
            continue
        sparse = loss_column and stats.count < store.columns[loss_column[0]].count / 2
        if role == "step" and sparse and not stats.text:
            continue  # it counts something else, such as validation batches
        if stats.count == 1 and role == "val_loss" and not names.words(name) & names.VALIDATION:
            continue  # a single test loss is the final test, not a validation series
        # Rank last a column with one value (a summary), and a constant step (a setting).
        ranks[column] = (not stats.varies if role == "step" else stats.count < 2, fit)
    top = min(ranks.values(), default=None)
    best = sorted(column for column, fit in ranks.items() if fit == top)
    if len({store.columns[column].fingerprint for column in best}) < 2:
        return sorted(best, key=lambda column: free[column].lower() != role)[:1]
    exact = [column for column in best if free[column].lower() == role]
    if store.namesakes.intersection(best):
        exact = []
    option = f"--column {shlex.quote(f'{role}={best[0]}')}"
    # A GAN or an RL agent has several losses of equal standing, and none measures progress.
    generators = names.generator_losses(free.values())
    exact = exact or [column for column in best if free[column] in generators][:1]
    equals = role != "step" and (generators or any(map(names.is_reward, free.values())))
    if len(exact) != 1 and role in ("loss", "val_loss", "step") and not equals:
        raise HistoryError(f"{quote_all(best)} fit {role} equally well: choose one, as in {option}")
    taken = (exact or best)[0]
    others = quote_all(column for column in best if column != taken)
    notes.append(f"Took {taken!r} as {role}, not {others}; --column {role}=NAME takes another.")
    return [taken]


def _require_numbers(name: str, column: str, store: RowStore, notes: list[str]) -> None:
    stats = store.columns[column]
    if not stats.count and stats.text is None:
        raise HistoryError(f"column {column!r} holds no number; take another with --column")
    if name == "loss" and stats.nulls:
        notes.append(
            f"{column!r} is null in {stats.nulls:,} rows, read as not logged. Some JSON writers "
            "store NaN as null; such a fault does not show here."
        )
    if stats.text is None or name == "epoch":
        return
    place, value = stats.text
    if name == "step" and stats.count and not stats.ambiguous:
        last = next((at for at, values in store.rows(backwards=True) if column in values), place)
        if place > last:
            return  # a footer such as "mean"; rows without a step are left out
    problem = (
        "could have a decimal comma or a thousands separator; write the decimals with a point "
        "and no thousands separators"
        if stats.ambiguous
        else f"is not a number; correct or empty it, or take another column with --column "
        f"{name}=NAME"
    )
    raise HistoryError(f"{store.unit} {place}: {value[:60]!r} in column {column!r} {problem}")


def _metric_names(trainer: TrainerFormat, chosen: dict[str, list[str]]) -> dict[str, str]:
    """Names each column's metric. An unchosen column named like a role becomes `logged_NAME`."""
    metrics = {}
    for column, name in trainer.metrics.items():
        bare = name.removeprefix(names.OWN_PREFIX)
        if bare not in trainer.metrics and bare not in names.ROLES:
            name = bare  # the name that it had in the live run
        metrics[column] = f"logged_{name}" if name in chosen or name in names.ROLES else name
    for name, (column, *more) in chosen.items():
        if name == "step":
            metrics.pop(column, None)
        elif not more:
            metrics[column] = name
    return metrics
