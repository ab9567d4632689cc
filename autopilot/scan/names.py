"""Matches column names such as `train/loss` or `GradNorm` to roles, by their words."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

ROLES = ("step", "loss", "val_loss", "grad_norm", "lr", "loss_scale")
OWN_PREFIX = "autopilot/"
# In a table with one value a row, the column that names the metric.
METRIC_COLUMNS = frozenset({"key", "tag", "metric", "name", "metric_name", "variable"})

TRAINING = frozenset({"train", "training", "trn", "tr"})
VALIDATION = frozenset({"val", "valid", "validation", "validate", "eval", "evaluation", "dev"})
HELD_OUT = VALIDATION | {"test", "testing"}

PHASES = TRAINING | HELD_OUT
_FILLER = TRAINING | {
    *("autopilot", "trainer", "metric", "metrics", "log", "logs", "stats", "charts", "scalars"),
    *("optim", "optimizer", "opt", "amp", "current", "avg", "average", "mean", "per"),
}
_STEP = frozenset({"step", "steps", "iter", "iters", "iteration", "iterations", "it", "itr"})
_UPDATE = frozenset({"update", "updates"})
_BATCH = frozenset({"batch", "batches"})
_EPOCH = frozenset({"epoch", "epochs", "ep"})
_COUNTING = frozenset({"num", "number", "no", "nr", "n", "idx", "index", "id", "count"})
_DERIVED = frozenset(
    {"best", "min", "max", "std", "var", "delta", "diff", "weight", "coef", "time", "hparam"}
    | {"scale", "scaler", "scaling", "decay", "ratio", "factor", "momentum", "clip", "config"}
)
_KINDS_OF_LOSS = ({"xent"}, {"nll"}, {"crossentropy"}, {"cross", "entropy"})
_GENERATOR = frozenset({"g", "gen", "generator"})
_DISCRIMINATOR = frozenset({"d", "dis", "disc", "discriminator", "critic"})
_REWARD = frozenset({"reward", "rewards", "rew", "return", "returns"})
# DPO and reward models log rewards too, but their loss is an ordinary objective.
_NOT_A_REWARD = frozenset({"chosen", "rejected", "margin", "margins", "accuracies", "loss", "code"})
_JOINED_WORDS = re.compile(r"(?<=[a-z])(?=(?:loss|norm|rate|scale|step)$)")

Rank = tuple[int, ...]


@lru_cache(maxsize=4096)
def words(name: str) -> frozenset[str]:
    """Splits a name into lower-case words: 'Train/GradNorm (L2)' gives train, grad and norm."""
    name = unicodedata.normalize("NFKC", name)
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[GD]$)", " ", name).lower()
    notes = " ".join(re.findall(r"\(.*?\)|\[.*?\]", name))
    found = re.findall(r"[^\W_]+", re.sub(r"\(.*?\)|\[.*?\]", " ", name))
    found += [word for word in re.findall(r"\w+", notes) if word in HELD_OUT]
    return frozenset(part for word in found for part in _JOINED_WORDS.split(word))


@lru_cache(maxsize=1 << 14)
def rank(name: str, role: str) -> Rank | None:
    """Scores how well a name fits a role or "epoch". Lower is better; None means no fit."""
    name_words = words(name) - _FILLER
    if role not in ("loss", "val_loss"):  # `lr_value` is the rate, but `value_loss` is a part
        name_words -= {"value"}
    if role == "epoch":
        return (0,) if name_words & _EPOCH and name_words <= _EPOCH | _COUNTING else None
    if role == "step":
        fit = _rank_step(name_words)
    elif role in ("loss", "val_loss"):
        fit = _rank_loss(name_words, held_out=role == "val_loss")
    else:
        fit = _rank_other(name_words, role)
    own = name.rpartition("/")[0] + "/" == OWN_PREFIX
    return fit and (not own, *fit)


def is_known(name: str) -> bool:
    return any(rank(name, role) for role in (*ROLES, "epoch"))


def is_reward(name: str) -> bool:
    return bool(words(name) & _REWARD) and not words(name) & (_NOT_A_REWARD | _DERIVED)


def generator_losses(metrics: Collection[str]) -> list[str]:
    """Returns the generator's losses if the metrics include a GAN's pair, and else nothing."""
    losses = [name for name in metrics if rank(name, "loss")]
    paired = any(words(name) & _DISCRIMINATOR for name in losses)
    return [name for name in losses if paired and words(name) & _GENERATOR]


def in_phase(name: str, phase: str) -> str:
    """Returns a metric's name in a held-out phase: `loss` and "val" give `val_loss`."""
    shared = rank(name, "step") or rank(name, "epoch") or rank(name, "lr")
    return name if shared or words(name) & HELD_OUT else f"{phase}_{name}"


def _rank_step(name_words: frozenset[str]) -> Rank | None:
    unit = name_words - _COUNTING - {"global"}
    for place, units in enumerate((_STEP, _UPDATE, _BATCH)):
        if unit and unit <= units:
            return ("global" not in name_words, place, "step" not in unit)
    return None


def _rank_loss(name_words: frozenset[str], held_out: bool) -> Rank | None:
    is_named_by_its_kind = any(name_words - HELD_OUT == kind for kind in _KINDS_OF_LOSS)
    if (
        not (name_words & {"loss", "losses"} or is_named_by_its_kind)
        or name_words & _DERIVED
        or bool(name_words & HELD_OUT) != held_out
    ):
        return None
    per_step, per_epoch = bool(name_words & (_STEP | _BATCH)), bool(name_words & _EPOCH)
    other = name_words - {"loss", "losses", "total", "lm"} - HELD_OUT - _STEP - _BATCH - _EPOCH
    # Prefer the per-step training loss, and the per-epoch validation loss.
    grain = per_step if held_out else per_epoch
    return (bool(other) + is_named_by_its_kind, held_out and not name_words & VALIDATION, grain)


def _rank_other(name_words: frozenset[str], role: str) -> Rank | None:
    spellings = {
        "grad_norm": ("grad norm", "gradient norm", "grads norm", "gnorm", "g norm"),
        "lr": ("lr", "learning rate", "lrate", "l rate"),
        "loss_scale": ("loss scale", "grad scale", "scaler scale", "loss scaler", "grad scaler"),
    }[role]
    for spelling in spellings:
        rest = name_words - set(spelling.split())
        if name_words >= set(spelling.split()) and not rest & (_DERIVED - {"scale"} | HELD_OUT):
            other = rest - {"total", "global", "l2", "2", "0"} - _STEP - _EPOCH
            if role != "lr" and other - {"unclipped", "raw", "pre"}:
                return None  # one layer's norm does not stand for the model's
            return (bool(other), bool(rest & _EPOCH))
    return None
