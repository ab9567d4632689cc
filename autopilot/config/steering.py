"""An operator's command to a live run, and the part of a config that such a command can load."""

import hashlib
import json
from typing import Any, Self

from pydantic import Field, model_validator

from autopilot.config.model import Config
from autopilot.config.policy import Step, Trial, require_answers
from autopilot.config.settings import Settings, reject

POLICY_KEYS = ("policies", "defaults", "detectors", "renew_after")
NARROWING = "narrowed-defaults"  # the id of autopilot's own command, when a run turns private
_NO_TRIAL = frozenset({"stop", "restart", "rollback", "restore_best"})


class SteeringCommand(Settings):
    """Actions to carry out once, or else new policies. Its JSON form is in the journal."""

    id: str = Field(pattern=r"^[\w-]{1,64}$")
    source: str = Field("the command line", max_length=100)
    actions: tuple[Step, ...] = Field((), max_length=20)
    trial: Trial | None = None
    policies: dict[str, Any] | None = None  # the `POLICY_KEYS` of a config

    @model_validator(mode="after")
    def _can_be_carried_out(self) -> Self:
        names = [action.name for action in self.actions]
        if bool(names) == (self.policies is not None):
            reject("give either actions or new policies")
        require_answers(names, "operator")
        if self.policies is not None and not self.policies.keys() <= set(POLICY_KEYS):
            reject(f"a live run can load only {', '.join(POLICY_KEYS)}")
        if self.trial and (final := _NO_TRIAL.intersection(names)):
            reject(f"{min(final)} cannot be undone, so it is no trial")
        if self.trial and not any(action.intervenes for action in self.actions):
            reject("a trial needs an action that changes training, such as scale_lr")
        return self


def policy_keys(config: Config) -> dict[str, Any]:
    """The part of a config that a live run can replace, as JSON."""
    dumped = config.dump()
    return {key: dumped[key] for key in POLICY_KEYS}


def with_policies(config: Config, policies: dict[str, Any]) -> Config:
    """Returns `config` with its `policy_keys` replaced."""
    loaded = Config.model_validate(policies)
    return config.model_copy(update={key: getattr(loaded, key) for key in POLICY_KEYS})


def fingerprint(config: Config) -> str:
    """A short hash of the `policy_keys`."""
    text = json.dumps(policy_keys(config), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
