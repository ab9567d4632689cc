"""Opens the recorded runs in a source, and hands out each one's metrics as rows."""

import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from autopilot.history.readers import names
from autopilot.history.readers.column_roles import ColumnRoles, choose_columns
from autopilot.history.readers.locate import locate
from autopilot.history.readers.row_store import RowStore
from autopilot.history.readers.source import HistoryError, quote_all
from autopilot.history.readers.steps import StepResolver
from autopilot.history.readers.trainer_formats import split_wandb_export


class History:
    """One recorded run: its format, the columns that were chosen, and its rows."""

    def __init__(
        self, source: str, name: str, store: RowStore, selected: ColumnRoles, notes: list[str]
    ) -> None:
        self._source, self._selected = source, selected
        self.name = name  # empty where the source holds one run
        self.notes = list(notes)  # complete once `rows` has been read through
        self.steps = StepResolver(store, selected, self.notes)
        self.format = selected.format
        self.adversarial = selected.adversarial
        self.reward = next(filter(names.is_reward, selected.metrics.values()), None)
        taken = {role: " + ".join(parts) for role, parts in selected.roles.items()}
        taken["step"] = self.steps.column or ""
        self.columns = {role: taken[role] for role in names.ROLES if taken.get(role)}

    def rows(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Yields each step with its metrics, in increasing order. It can be called again."""
        known = self._selected.metrics
        sums = {role: parts for role, parts in self._selected.roles.items() if len(parts) > 1}
        with _reading(self._source):
            for step, values in self.steps.rows():
                metrics = {known[name]: value for name, value in values.items() if name in known}
                for role, parts in sums.items():
                    if all(part in values for part in parts):
                        metrics[role] = sum(values[part] for part in parts)
                if metrics:
                    yield step, metrics


class Histories:
    """The runs in a file, a folder, `mlflow:RUN_ID` or `wandb:ENTITY/PROJECT/ID`, read one by one.

    `columns` maps a role, or any other metric name, to the column that holds it. A run that cannot
    be read is listed in `unreadable`. If none can be read, iterating raises `HistoryError`.
    """

    def __init__(self, source: str, columns: Mapping[str, str] = {}) -> None:
        self._source, self._columns = str(source), columns
        self.unreadable: dict[str, str] = {}  # the cause, by the run's name

    def __iter__(self) -> Iterator[History]:
        found = False
        for name, store, notes in self._stores():
            with self._skipping(name):
                selected = choose_columns(store, self._columns, notes)
                for history in self._split(name, store, selected, notes):
                    found = True
                    yield history
        if not found:
            name, cause = next(iter(self.unreadable.items()))
            if len(self.unreadable) > 1:
                cause = f"none of its {len(self.unreadable):,} runs can be read; {name}: {cause}"
            raise HistoryError(f"{self._source}: {cause}")

    def _stores(self) -> Iterator[tuple[str, RowStore, list[str]]]:
        """Yields the rows of each file, tracker run, or run of a W&B export."""
        with _reading(self._source):
            locations = locate(self._source)
        for location in locations:
            name = location.name if len(locations) > 1 else ""
            notes = [f"Read {location.name}."] if location.name and not name else []
            with self._skipping(name):
                for source in location.read(notes):
                    runs = split_wandb_export(RowStore(source), self._columns)
                    for run, store in runs.items():
                        yield _join(name, source.name, run), store, list(notes)

    def _split(
        self, name: str, store: RowStore, selected: ColumnRoles, notes: list[str]
    ) -> Iterator[History]:
        """Yields the runs that share one table: those with a label, and each one's attempts."""
        whole = History(self._source, name, store, selected, notes)
        # Labels on steps that simply go on are the jobs of one resumed run.
        if whole.steps.overlapping and (runs := store.split_by_run()):
            for label, rows in runs.items():
                if any(selected.loss_column in values for _, values in rows.rows()):
                    yield from self._split(_join(name, label), rows, selected, notes)
                else:
                    self.unreadable[_join(name, label)] = f"it has no {selected.loss_column!r}"
        elif attempts := whole.steps.split_at_restarts():
            for number, rows in enumerate(attempts, 1):
                note = f"This attempt begins at {store.unit} {next(rows.rows())[0]:,}."
                label = _join(name, f"attempt {number}")
                yield History(self._source, label, rows, selected, [*notes, note])
        else:
            yield whole

    @contextmanager
    def _skipping(self, name: str) -> Iterator[None]:
        try:
            with _reading(""):
                yield
        except HistoryError as error:
            self.unreadable[name] = str(error)


def open_history(source: str, columns: Mapping[str, str] = {}) -> History:
    """Opens a source that holds exactly one run."""
    first, *others = Histories(source, columns)
    if others:
        runs = quote_all(history.name for history in (first, *others))
        raise HistoryError(f"{source}: it holds several runs, {runs}")
    return first


def _join(*parts: str) -> str:
    return ", ".join(filter(None, parts))


@contextmanager
def _reading(source: str) -> Iterator[None]:
    """Turns whatever can go wrong with a file into a `HistoryError` that names `source`."""
    try:
        yield
    except HistoryError as error:
        cause = str(error)
    except (EOFError, zlib.error) as error:
        cause = f"the gzip file is damaged or cut short ({error})"
    except RecursionError:
        cause = "it is nested too deeply to be a history"
    except (OSError, sqlite3.DatabaseError) as error:
        cause = f"cannot be read ({error})"
    else:
        return
    raise HistoryError(f"{source}: {cause}" if source else cause)
