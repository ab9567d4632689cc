"""Opens a recorded run and hands out its metrics as rows, one for each step."""

import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from autopilot.history.readers.column_roles import choose_columns
from autopilot.history.readers.locate import locate
from autopilot.history.readers.names import ROLES
from autopilot.history.readers.row_store import RowStore
from autopilot.history.readers.source import HistoryError
from autopilot.history.readers.steps import StepResolver


class History:
    """One recorded run: its format, the columns that were chosen, and its rows."""

    format: str
    columns: dict[str, str]  # by role, the column taken; "a + b" for a sum
    notes: list[str]  # what the user should know; complete once `rows` has been read through

    def __init__(self, source: str, columns: Mapping[str, str]) -> None:
        self._source = source
        self.notes = []
        with _reading(source):
            found = locate(source, self.notes)
            store = RowStore(found)
            self._selected = choose_columns(found.format, store, columns, self.notes)
            self._steps = StepResolver(store, self._selected, self.notes)
        self.format = self._selected.format
        taken = {role: " + ".join(parts) for role, parts in self._selected.roles.items()}
        taken["step"] = self._steps.column or ""
        self.columns = {role: taken[role] for role in ROLES if taken.get(role)}

    def rows(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Yields each step with its metrics, in increasing order. It can be called again."""
        names = self._selected.metrics
        sums = {role: parts for role, parts in self._selected.roles.items() if len(parts) > 1}
        with _reading(self._source):
            for step, values in self._steps.rows():
                metrics = {names[name]: value for name, value in values.items() if name in names}
                for role, parts in sums.items():
                    if all(part in values for part in parts):
                        metrics[role] = sum(values[part] for part in parts)
                if metrics:
                    yield step, metrics


def open_history(source: str, columns: Mapping[str, str] = {}) -> History:
    """Reads a file, a folder, `mlflow:RUN_ID` or `wandb:ENTITY/PROJECT/ID`.

    `columns` maps a role, or any other metric name, to the column that holds it. Faults in the
    history are raised here, as `HistoryError`, before any row is handed out.
    """
    return History(str(source), columns)


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except HistoryError as error:
        raise HistoryError(f"{source}: {error}") from None
    except (EOFError, zlib.error) as error:
        raise HistoryError(f"{source}: the gzip file is damaged or cut short ({error})") from None
    except RecursionError:
        raise HistoryError(f"{source}: it is nested too deeply to be a history") from None
    except (OSError, sqlite3.OperationalError) as error:
        raise HistoryError(f"{source}: cannot be read ({error})") from None
