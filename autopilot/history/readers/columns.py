"""Chooses the column for each role."""

import difflib
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from autopilot.core.records import MEASURED
from autopilot.history.readers import names
from autopilot.history.readers.dialects import Dialect, recognise
from autopilot.history.readers.source import HistoryError, listing
from autopilot.history.readers.survey import Survey


@dataclass
class Plan:
    format: str
    roles: dict[str, list[str]]  # the column for each, or the columns that add up to it
    epoch: str | None
    metrics: dict[str, str]  # every column that is read as it stands, with its metric's name

    @property
    def judged(self) -> str:
        """The column whose rows are the run's steps."""
        return (self.roles.get("loss") or self.roles["val_loss"])[0]


def choose(format: str, survey: Survey, choices: Mapping[str, str], notes: list[str]) -> Plan:
    if not any(column.count or column.text for column in survey.columns.values()):
        raise HistoryError("it holds no logged values")
    chosen = {_target(name): _resolve(name, given, survey) for name, given in choices.items()}
    for name in chosen.keys() - {*names.ROLES, *MEASURED, "epoch"}:
        for near in difflib.get_close_matches(name, names.ROLES, 1, 0.8):
            notes.append(f"{name!r} is not a role, so it names a metric. Did you mean {near!r}?")
    uses = Counter(parts[0] for parts in chosen.values() if len(parts) == 1)
    if twice := [column for column, count in uses.items() if count > 1]:
        raise HistoryError(f"--column gives {listing(twice)} more than one name; give it one")
    dialect = recognise(format, survey.columns, chosen)
    for role in ("loss", "val_loss", "step", "epoch", "grad_norm", "lr", "loss_scale"):
        if role not in chosen:
            taken = {part for parts in chosen.values() for part in parts}
            free = {c: name for c, name in dialect.metrics.items() if c not in taken}
            if parts := dialect.sums.get(role) or _best(role, free, chosen, survey, notes):
                chosen[role] = parts
    if not chosen.keys() & {"loss", "val_loss"}:
        raise HistoryError(
            f"found no loss or validation loss among its columns: {listing(survey.columns)}. "
            "Name one with --column loss=NAME or --column val_loss=NAME"
        )
    for name, parts in chosen.items():
        for part in parts:
            _require_numbers(name, part, survey, notes)
    if unclear := [c for c, held in survey.columns.items() if held.ambiguous]:
        notes.append(f"Left out values like 1,234 in {listing(unclear)}: they read two ways.")
    roles = {role: chosen[role] for role in names.ROLES if role in chosen}
    epoch = chosen.get("epoch", [None])[0]
    return Plan(dialect.name, roles, epoch, _metric_names(dialect, chosen))


def _target(name: str) -> str:
    name = name.strip()
    if not name:
        raise HistoryError("--column needs a name before the '=', as in --column loss=NAME")
    role = name.lower().replace("-", "_")
    return role if role in names.ROLES else name


def _resolve(name: str, given: str, survey: Survey) -> list[str]:
    def find(wanted: str) -> str | None:
        if wanted in survey.columns:
            return wanted
        folded = " ".join(wanted.lower().split())
        same = [c for c in survey.columns if folded in (c.lower(), c.lower().rpartition(" - ")[2])]
        return same[0] if len(same) == 1 else None

    summable = _target(name) in ("loss", "val_loss") and not find(given)
    parts = []
    for wanted in given.split("+") if summable else [given]:
        if (column := find(wanted)) is None:
            by_lower = {column.lower(): column for column in survey.columns}
            near = difflib.get_close_matches(wanted.strip().lower(), by_lower, 1)
            hint = f" Did you mean {by_lower[near[0]]!r}?" if near else ""
            raise HistoryError(
                f"--column {name}={given}: no column {wanted.strip()!r} holds a value.{hint} "
                f"Its columns are {listing(survey.columns)}"
            )
        parts.append(column)
    return parts


def _best(
    role: str,
    free: dict[str, str],
    chosen: dict[str, list[str]],
    survey: Survey,
    notes: list[str],
) -> list[str]:
    judged = chosen.get("loss") or chosen.get("val_loss")
    ranks = {}
    for column, name in free.items():
        held = survey.columns[column]
        if (fit := names.rank(name, role)) is None:
            continue
        if not (held.count or held.ambiguous or (held.text and name.lower() == role != "epoch")):
            continue
        sparse = judged and held.count < survey.columns[judged[0]].count / 2
        if role == "step" and sparse and not held.text:
            continue  # it counts something else, such as validation batches
        if held.count == 1 and role == "val_loss" and not names.words(name) & names.VALIDATION:
            continue  # the final test
        # Beside a series, a lone value is a summary, and a step that never moves is a setting.
        ranks[column] = (not held.varies if role == "step" else held.count < 2, fit)
    top = min(ranks.values(), default=None)
    best = sorted(column for column, fit in ranks.items() if fit == top)
    if len({survey.columns[column].digest for column in best}) < 2:
        return sorted(best, key=lambda column: free[column].lower() != role)[:1]
    exact = [column for column in best if free[column].lower() == role]
    if any("(column " in column for column in best):
        exact = []  # the same name twice
    option = f"--column {shlex.quote(f'{role}={best[0]}')}"
    if len(exact) != 1 and role in ("loss", "val_loss", "step"):
        raise HistoryError(f"{listing(best)} fit {role} equally well: choose one, as in {option}")
    taken = (exact or best)[0]
    others = listing(column for column in best if column != taken)
    notes.append(f"Took {taken!r} as {role}, not {others}; --column {role}=NAME takes another.")
    return [taken]


def _require_numbers(name: str, column: str, survey: Survey, notes: list[str]) -> None:
    held = survey.columns[column]
    if not held.count and held.text is None:
        raise HistoryError(f"column {column!r} holds no number; take another with --column")
    if name == "loss" and held.nulls:
        notes.append(
            f"{column!r} is null in {held.nulls:,} rows, read as not logged. Some JSON writers "
            "store NaN as null; such a fault does not show here."
        )
    if held.text is None or name == "epoch":
        return
    place, value = held.text
    if name == "step" and held.count and not held.ambiguous:
        last = next(at for at, values in survey.rows(backwards=True) if column in values)
        if place > last:
            return  # a footer such as "mean"; rows without a step are left out
    problem = (
        "could have a decimal comma or a thousands separator; write the decimals with a point "
        "and no thousands separators"
        if held.ambiguous
        else f"is not a number; correct or empty it, or take another column with --column "
        f"{name}=NAME"
    )
    raise HistoryError(f"{survey.unit} {place}: {value[:60]!r} in column {column!r} {problem}")


def _metric_names(dialect: Dialect, chosen: dict[str, list[str]]) -> dict[str, str]:
    """A column that was passed over must not take the name of the one that was chosen."""
    metrics = {}
    for column, name in dialect.metrics.items():
        bare = name.removeprefix(names.OWN_PREFIX)
        if bare not in dialect.metrics and bare not in names.ROLES:
            name = bare  # the name that it had in the live run
        metrics[column] = f"logged_{name}" if name in chosen or name in names.ROLES else name
    for name, (column, *more) in chosen.items():
        if name == "step":
            metrics.pop(column, None)
        elif not more:
            metrics[column] = name
    return metrics
