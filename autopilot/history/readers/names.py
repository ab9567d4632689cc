"""What a column's name says about its meaning."""

import re
import unicodedata
from functools import lru_cache

ROLES = ("step", "loss", "val_loss", "grad_norm", "lr", "loss_scale")
OWN_PREFIX = "autopilot/"

TRAINING = frozenset({"train", "training", "trn", "tr"})
VALIDATION = frozenset({"val", "valid", "validation", "validate", "eval", "evaluation", "dev"})
HELD_OUT = VALIDATION | {"test", "testing"}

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
_GLUED = re.compile(r"(?<=[a-z])(?=(?:loss|norm|rate|scale|step)$)")

Rank = tuple[int, ...]


@lru_cache(maxsize=4096)
def words(name: str) -> frozenset[str]:
    """'Train/GradNorm (L2)' has the words train, grad and norm."""
    name = unicodedata.normalize("NFKC", name)
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower()
    notes = " ".join(re.findall(r"\(.*?\)|\[.*?\]", name))
    found = re.findall(r"[^\W_]+", re.sub(r"\(.*?\)|\[.*?\]", " ", name))
    found += [word for word in re.findall(r"\w+", notes) if word in HELD_OUT]
    return frozenset(part for word in found for part in _GLUED.split(word))


def rank(name: str, role: str) -> Rank | None:
    """How well a name fits a role (or "epoch"); lower is better, and None is not at all."""
    said = words(name) - _FILLER
    if role not in ("loss", "val_loss"):  # a value loss is one of several, as is a policy loss
        said -= {"value"}
    if role == "epoch":
        return (0,) if said & _EPOCH and said <= _EPOCH | _COUNTING else None
    if role == "step":
        fit = _as_step(said)
    elif role in ("loss", "val_loss"):
        fit = _as_loss(said, held_out=role == "val_loss")
    else:
        fit = _as_gauge(said, role)
    own = name.rpartition("/")[0] + "/" == OWN_PREFIX
    return fit and (not own, *fit)


def is_known(name: str) -> bool:
    return any(rank(name, role) for role in (*ROLES, "epoch"))


def _as_step(said: frozenset[str]) -> Rank | None:
    unit = said - _COUNTING - {"global"}
    for place, units in enumerate((_STEP, _UPDATE, _BATCH)):
        if unit and unit <= units:
            return ("global" not in said, place, "step" not in unit)
    return None


def _as_loss(said: frozenset[str], held_out: bool) -> Rank | None:
    if not said & {"loss", "losses"} or said & _DERIVED or bool(said & HELD_OUT) != held_out:
        return None
    per_step, per_epoch = bool(said & (_STEP | _BATCH)), bool(said & _EPOCH)
    other = said - {"loss", "losses", "total", "lm"} - HELD_OUT - _STEP - _BATCH - _EPOCH
    # Training is judged on its finest record, validation on whole passes.
    grain = per_step if held_out else per_epoch
    return (bool(other), held_out and not said & VALIDATION, grain)


def _as_gauge(said: frozenset[str], role: str) -> Rank | None:
    spellings = {
        "grad_norm": ("grad norm", "gradient norm", "grads norm", "gnorm", "g norm"),
        "lr": ("lr", "learning rate", "lrate", "l rate"),
        "loss_scale": ("loss scale", "grad scale", "scaler scale", "loss scaler", "grad scaler"),
    }[role]
    for spelling in spellings:
        rest = said - set(spelling.split())
        if said >= set(spelling.split()) and not rest & (_DERIVED - {"scale"} | HELD_OUT):
            other = rest - {"total", "global", "l2", "2", "0"} - _STEP - _EPOCH
            if role != "lr" and other - {"unclipped", "raw", "pre"}:
                return None  # one layer's norm does not stand for the model's
            return (bool(other), bool(rest & _EPOCH))
    return None
