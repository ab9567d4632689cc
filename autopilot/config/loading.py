"""Turns what a user hands over into a resolved config, with the default policies merged in."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from autopilot.config.model import Config
from autopilot.config.policy import Policy
from autopilot.config.yaml_file import YamlFile
from autopilot.engine.actions import Action
from autopilot.engine.registry import DETECTORS
from autopilot.errors import ConfigError
from autopilot.redact import printable

ConfigSource = str | PathLike[str] | Mapping[str, Any] | Config | None

_LACKING = {
    "clip_norm": "there is no clip_norm to scale; set one, as in `clip_norm: 1.0`",
    "scaler": "no GradScaler was passed to wrap",
    "dropout": "the model has no dropout to scale; add some, or set `at_least`",
}
DEFAULTS_FILE = Path(__file__).with_name("defaults.yaml")

# A trial of a hyperparameter search, and differentially private training.
RunKind = Literal["search", "private"]

_DAMAGE_ALERT = {
    "when": ["gradient_explosion", "divergence", "loss_spike"],
    "if": {"lasting": True},
    "do": "alert",
    "cooldown": 2000,
}
_EARLY_STOPPING = (
    {"when": "overfitting", "if": {"improved": True, "others_gained": True}, "do": "stop"},
    {"when": "overfitting", "if": {"improved": True}, "do": ["restore_best", "stop"]},
)
_RATE_TUNING = {"when": "learning_rate", "do": "tune_lr", "limit": 4}
# A NaN that the weights cause is the result of the hyperparameters, and no bad batch.
_SKIP_ONLY_BAD_BATCHES = (
    {"when": "nan", "if": {"blown_up": True}, "do": "mute"},
    {"when": "nan", "if": {"lasting": False, "weights_at_fault": False}, "do": "skip_step"},
)
_LET_IT_DIVERGE = {"when": "nan", "do": "mute"}
_RESTARTS = (
    {"when": "hang", "do": "restart"},
    {"when": "job_died", "if": {"repeated": False}, "do": "restart"},
)


def load_config(
    source: ConfigSource,
    lacks: Sequence[str] = (),
    clip_norm: float | None = None,
    strict: bool = True,
) -> Config:
    """The config with the default policies merged in and every threshold spelled out.

    `lacks` lists the `Action.needs` that the run does not meet; with `strict`, an action that has
    such a need is an error. `clip_norm` is a trainer's own setting, used where the config has none.
    """
    file = YamlFile(source) if isinstance(source, str | PathLike) else None
    config = _validate(file.data if file else source, file)
    if clip_norm and config.clip_norm is None:
        config = config.model_copy(update={"clip_norm": float(clip_norm)})
    for number, policy in enumerate(config.policies if strict else ()):
        for index, action in enumerate(policy.do):
            # Without a scaler, scale_collapse never fires, so one file can serve every precision.
            if policy.when != ("scale_collapse",) and (problem := unmet_need(action, lacks)):
                raise ConfigError(_located(("policies", number, "do", index), problem, file))
    return _resolved(config)


def expects_a_clip(config: Config) -> bool:
    """Whether a policy of the user's scales a clip. Only the first update shows if there is one."""
    own = own_policies(config)
    return any(action.needs == "clip_norm" for policy in own for action in policy.do)


def load_unresolved(path: Path) -> Config:
    """A policy file as it is written, without the default policies."""
    file = YamlFile(path)
    return _validate(file.data, file)


def unmet_need(action: Action, lacks: Collection[str]) -> str | None:
    """Why an action cannot apply to a run that lacks these things, or None if it can."""
    if action.needs and action.needs in lacks and not getattr(action, "at_least", 0):
        key = action.needs.replace("_", " ")
        lack = _LACKING.get(action.needs, f"the optimizer's {key} is 0 or missing")
        return f"{action.name} cannot apply: {lack}"
    return None


def _validate(data: Any, file: YamlFile | None) -> Config:
    if data is not None and not isinstance(data, Mapping | Config):
        where = file.path if file else "config"
        raise ConfigError(
            f"{where}: expected keys such as `policies:` at the top, not a {type(data).__name__}"
        )
    if file and isinstance(data, Mapping):
        unset = file.blank_keys() & set(Config.model_fields)
        data = {key: value for key, value in data.items() if key not in unset}
    try:
        return data if isinstance(data, Config) else Config.model_validate(dict(data or {}))
    except ValidationError as error:
        problems = [
            _located(problem["loc"], _in_words(problem), file)
            for problem in error.errors()
            # A list whose only item is invalid is reported as empty too.
            if problem["type"] != "too_short" or error.error_count() == 1
        ]
        raise ConfigError("\n".join(map(printable, problems[:10]))) from None


def _in_words(problem: Mapping[str, Any]) -> str:
    message: str = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        return "this key is required"
    if problem["type"] == "too_short":
        return "this list is empty"
    if problem["type"] == "model_type":
        message = "expected keys and values"
    elif problem["type"] == "tuple_type":
        message = "expected a list"
    given = problem["input"]
    shown = isinstance(given, str | int | float) and problem["type"] != "value_error"
    return message[:1].lower() + message[1:] + (f", not {given!r}" if shown else "")


def _located(location: Sequence[str | int], problem: str, file: YamlFile | None) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    where = f"{file.path}, line {file.line_of(location)}" if file else "config"
    return f"{where}: {key.lstrip('.')}: {problem}" if key else f"{where}: {problem}"


def _resolved(config: Config) -> Config:
    policies = _with_defaults(config)
    in_force = {name for policy in policies for name in policy.when if isinstance(name, str)}
    detectors = {
        name: config.settings_for(name)
        for name in DETECTORS
        if name in in_force or name in config.detectors
    }
    resolved = {"policies": policies, "defaults": False, "detectors": detectors}
    return config.model_copy(update=resolved)


class DefaultPolicy(Policy):
    """A policy that a preset has supplied. A run's kind can narrow these, and never the user's."""


def _with_defaults(config: Config) -> tuple[Policy, ...]:
    """The config's policies, then those of its preset for every other detector."""
    preset = _preset(config.defaults) if config.defaults else ()
    unanswered = {name for name in _detectors(preset) if not config.guards(name)}
    return (*config.policies, *_only_for(unanswered, preset))


def narrowed(config: Config, kind: RunKind | None) -> Config:
    """A resolved config, with its default policies replaced by those for this kind of run."""
    if kind is None:
        return config
    return replace_defaults(config, _answered_by_default(config), _preset(kind))


def for_restarts(config: Config) -> Config:
    """A resolved config for a job that is restarted. By default a hang then ends the attempt."""
    detectors = {"hang"} & _answered_by_default(config)
    if not config.guards("job_died"):  # whatever the preset, since the user has asked for restarts
        detectors.add("job_died")
    return replace_defaults(config, detectors, _read(*_RESTARTS))


def replace_defaults(config: Config, detectors: set[str], new: Iterable[Policy] = ()) -> Config:
    """A resolved config, with what `new` has for these detectors in place of their defaults."""
    defaults = [policy for policy in config.policies if isinstance(policy, DefaultPolicy)]
    kept = _only_for(_detectors(defaults) - detectors, defaults)
    policies = (*own_policies(config), *kept, *_only_for(detectors, new))
    return config.model_copy(update={"policies": policies})


def _answered_by_default(config: Config) -> set[str]:
    return _detectors(policy for policy in config.policies if isinstance(policy, DefaultPolicy))


def own_policies(config: Config) -> list[Policy]:
    """Those of a resolved config's policies that the user wrote."""
    return [policy for policy in config.policies if not isinstance(policy, DefaultPolicy)]


@cache
def _preset(name: Literal[True, "cautious", "bold"] | RunKind) -> tuple[Policy, ...]:
    match name:
        case "bold":
            return (*_read(*_EARLY_STOPPING, _RATE_TUNING), *_preset(True))
        case "cautious":
            return _alerts_and_remedies_for("nan", "oom", "data_error")
        case "search":  # a dropped batch or a split one leaves every hyperparameter as it is
            for_nan = _read(*_SKIP_ONLY_BAD_BATCHES, _LET_IT_DIVERGE)
            return (*for_nan, *_alerts_and_remedies_for("oom", "data_error"))
        case "private":  # whatever depends on the data is outside the privacy accounting
            return (*_read(_LET_IT_DIVERGE), *_alerts_and_remedies_for())
    return _read(*YamlFile(DEFAULTS_FILE).data["policies"])


def _alerts_and_remedies_for(*repaired: str) -> tuple[Policy, ...]:
    policies: list[Policy] = []
    for policy in _preset(True):
        acts = any(action.intervenes for action in policy.do)
        policies += _only_for(set(repaired), [policy]) if acts else [policy]
    return (*policies, *_read(_DAMAGE_ALERT))


def _read(*policies: dict[str, Any]) -> tuple[Policy, ...]:
    return tuple(map(DefaultPolicy.model_validate, policies))


def _detectors(policies: Iterable[Policy]) -> set[str]:
    return {str(name) for policy in policies for name in policy.when}


def _only_for(detectors: set[str], policies: Iterable[Policy]) -> list[Policy]:
    return [
        policy.model_copy(update={"when": when})
        for policy in policies
        if (when := tuple(name for name in policy.when if name in detectors))
    ]
