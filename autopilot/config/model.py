"""`Config`, the validated form of a policy file, with its sections."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    WithJsonSchema,
    field_validator,
)

from autopilot.config.policy import Policy, detector_name
from autopilot.config.settings import Settings, reject, validate_under
from autopilot.config.trackers import Trackers
from autopilot.engine.registry import DETECTORS
from autopilot.redact import redact

_URL = re.compile(r"[A-Za-z][\w+.-]*://")


def _addresses(value: Any) -> tuple[SecretStr, ...]:
    """No message from here may quote what was given."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    addresses = []
    for index, item in enumerate(items):
        text = item.get_secret_value() if isinstance(item, SecretStr) else item
        if not isinstance(text, str) or not _URL.match(text.strip()):
            reject("expected a URL, such as https://... or slack://...", at=(index,))
        addresses.append(SecretStr(text.strip()))
    return tuple(addresses)


_ONE = {"type": "string", "pattern": f"^{_URL.pattern}"}
Addresses = Annotated[
    tuple[SecretStr, ...],
    PlainValidator(_addresses),
    WithJsonSchema({"anyOf": [_ONE, {"type": "array", "items": _ONE}, {"type": "null"}]}),
]


class Snapshots(Settings):
    """The states kept for rollback."""

    every_steps: PositiveInt | None = None
    """By default 25, growing to 200 in a long run, and to 1,000 where a state of over 16 MB would
    take 0.5% of the time. Set it to make a large model's rollbacks repeat from run to run."""
    keep: int = Field(4, ge=2)
    """How many to hold."""
    trust_after: NonNegativeInt = 10
    """Healthy steps that must follow a snapshot before a rollback uses it."""
    memory_mb: float | None = Field(None, ge=0)
    """Each rank's host memory for autopilot, with all copies of the state. By default a quarter of
    what is free at `wrap` under any cgroup or Slurm limit, over the machine's ranks."""
    disk_mb: float | None = Field(None, ge=0)
    """Each rank's room in the run folder for the snapshots that memory cannot hold. By default half
    of what is free at `wrap`, over all ranks."""


class Checkpoints(Settings):
    """The states written to the run folder for `resume`."""

    every_steps: PositiveInt | None = None
    """Write one at the first clean point after this many steps."""
    every_minutes: PositiveFloat | None = 30.0
    """Write one after this much time; null for never."""
    keep: PositiveInt = 3
    """How many to hold."""
    on_sigterm: bool = True
    """On SIGTERM, write one at the next clean point and exit."""
    on_error: bool = True
    """Write one, beside `last.pt`, when an uncaught error or Ctrl-C ends the run."""


def _tuning(value: Any) -> dict[str, Settings]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        reject("expected a mapping from detector names to their settings")
    tuned = {}
    for key, given in value.items():
        name = detector_name(key, at=(str(key),))
        tuned[name] = validate_under(str(key), DETECTORS[name].Settings, given or {})
    return tuned


def _dump_tuning(tuned: dict[str, Settings]) -> dict[str, Any]:
    return {name: settings.model_dump(mode="json") for name, settings in tuned.items()}


class Config(Settings):
    """Everything that a policy file can say."""

    tracker: Trackers = Field(default_factory=Trackers)
    """`auto`, `mlflow`, `wandb`, `none`, a list, or a mapping with settings."""
    notify: Addresses = Field((), exclude=True, repr=False)
    """Addresses to tell of a give-up, a stop, a crash, a hang, a mistake or an intervention: a
    chat's webhook, an Apprise URL, or any other that gets a JSON POST. They are stored nowhere."""
    clip_norm: float | Literal["auto"] | None = None
    """Clip gradients to this norm; `auto` follows the run's own norms. Off by default."""
    policies: tuple[Policy, ...] = ()
    """Policies for a detector replace the default ones for that detector."""
    defaults: bool | Literal["cautious", "bold"] = True
    """Keep the default policies of the other detectors. `cautious` keeps only their remedies for
    values that are not finite, a loader's failures and running out of memory, and alerts on all
    else. `bold` also stops a run that overfits, and mends a wrong learning rate."""
    detectors: Annotated[
        dict[str, Settings], PlainValidator(_tuning), PlainSerializer(_dump_tuning)
    ] = Field(default_factory=dict)
    """Thresholds, by detector name."""
    dry_run: bool = False
    """Record what would be done, and do none of it. `clip_norm` itself still applies."""
    renew_after: PositiveInt = 2000
    """Healthy steps in a row after which every `limit` starts again."""
    snapshots: Snapshots = Field(default_factory=Snapshots)
    """The states kept for rollback."""
    checkpoint: Checkpoints = Field(default_factory=Checkpoints)
    """The states written to disk; `false` for none."""
    progress: Literal["auto", "plain", "off"] = "auto"
    """Progress inside `pilot.batches`, plain lines in any loop, or only decisions and warnings."""
    perplexity: bool = False
    """Show the exponential of the loss."""
    report: bool = True
    """Write report.html into the run folder at close."""
    close_seconds: float = Field(20.0, gt=0, le=1e9)  # a thread cannot wait ten times as long
    """How long `close` waits for trackers and notifications."""

    @field_validator("clip_norm", mode="plain")
    @classmethod
    def _clip(cls, value: Any) -> Any:
        word = value.strip().lower() if isinstance(value, str) else value
        if word is None or word is False or word in ("off", "none"):
            return None
        if word == "auto":
            return word
        try:
            if word is not True and 0 < float(word) < float("inf"):
                return float(word)
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError(f"expected a number above 0, auto or null, not {value!r}")

    @field_validator("defaults", mode="wrap")
    @classmethod
    def _preset(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value.lower() if isinstance(value, str) else value)
        except ValueError:
            raise ValueError(f"expected true, false, cautious or bold, not {value!r}") from None

    @field_validator("policies", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return () if value is None else [value] if isinstance(value, dict | Policy) else value

    @field_validator("progress", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return {True: "auto", False: "off"}[value] if isinstance(value, bool) else value

    @field_validator("snapshots", "checkpoint", mode="before")
    @classmethod
    def _section(cls, value: Any, info: Any) -> Any:
        if value is False and info.field_name == "checkpoint":
            return {"every_minutes": None, "on_sigterm": False, "on_error": False}
        return {} if value is None or value is True else value

    def settings_for(self, detector: str) -> Any:
        return self.detectors.get(detector) or DETECTORS[detector].Settings()

    @property
    def monitor(self) -> tuple[str, float]:
        """The metric that picks the best weights, and the sign that makes lower values better."""
        settings = self.settings_for("overfitting")
        return settings.monitor, settings.sign

    @property
    def needs_snapshots(self) -> bool:
        """Whether anything may restore a snapshot, or test the weights against one."""
        tested = ("nan", "divergence", "loss_spike", "gradient_explosion")
        return self.uses("rollback") or self.uses("tune_lr") or any(map(self.guards, tested))

    @property
    def keeps_best(self) -> bool:
        """Whether the best weights must come through a resume, for `best.pt` or `restore_best`."""
        return self.guards("overfitting") or self.uses("restore_best")

    def uses(self, action: str) -> bool:
        """Whether any policy has this action."""
        return any(step.name == action for policy in self.policies for step in policy.do)

    def guards(self, detector: str) -> bool:
        """Whether any policy answers this detector, without which it does not run."""
        return any(detector in policy.when for policy in self.policies)

    def dump(self) -> dict[str, Any]:
        """JSON-able, and without credentials."""
        data = self.model_dump(mode="json", by_alias=True)
        mlflow = data["tracker"]["mlflow"]
        if mlflow and mlflow["uri"]:
            mlflow["uri"] = redact(mlflow["uri"])
        return data
