"""The default policies: the presets that `defaults:` names, and the narrower ones of some runs."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Literal

from autopilot.config.model import Config
from autopilot.config.policy import Policy
from autopilot.config.yaml_file import YamlFile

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
_SKIP_BAD_BATCH = {"when": "nan", "if": {"lasting": False}, "do": "skip_step"}
_LET_IT_DIVERGE = {"when": "nan", "do": "mute"}


class DefaultPolicy(Policy):
    """A policy that a preset has supplied. A run's kind can narrow these, and never the user's."""


def with_defaults(config: Config) -> tuple[Policy, ...]:
    """The config's policies, then those of its preset for every other detector."""
    preset = _preset(config.defaults) if config.defaults else ()
    unanswered = {name for name in _detectors(preset) if not config.guards(name)}
    return (*config.policies, *_only_for(unanswered, preset))


def narrowed(config: Config, kind: RunKind | None) -> Config:
    """A resolved config, with its default policies replaced by those for this kind of run."""
    if kind is None:
        return config
    defaults = [policy for policy in config.policies if isinstance(policy, DefaultPolicy)]
    policies = (*own_policies(config), *_only_for(_detectors(defaults), _preset(kind)))
    return config.model_copy(update={"policies": policies})


def own_policies(config: Config) -> list[Policy]:
    """Those of a resolved config's policies that the user wrote."""
    return [policy for policy in config.policies if not isinstance(policy, DefaultPolicy)]


@cache
def _preset(name: Literal[True, "cautious", "bold"] | RunKind) -> tuple[Policy, ...]:
    match name:
        case "bold":
            return (*_read(*_EARLY_STOPPING), *_preset(True))
        case "cautious":
            return _alerts_and_remedies_for("nan", "oom")
        case "search":  # a dropped batch or a split one leaves every hyperparameter as it is
            return (*_read(_SKIP_BAD_BATCH, _LET_IT_DIVERGE), *_alerts_and_remedies_for("oom"))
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
