"""Decides which column of a history is the loss, the step, the learning rate and so on."""

import difflib
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from autopilot.core.records import MEASURED
from autopilot.history.readers import names
from autopilot.history.readers.row_store import RowStore
from autopilot.history.readers.source import HistoryError, quote_all
from autopilot.history.readers.trainer_formats import TrainerFormat, recognise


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
    trainer = recognise(store)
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
    if any("(column " in column for column in best):
        exact = []  # the same name twice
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
