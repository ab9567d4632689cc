"""The base class of detectors, and the one behind a condition on a metric."""

from typing import TYPE_CHECKING, Any, ClassVar

from autopilot.config import settings as base
from autopilot.engine.baseline import RunStats
from autopilot.engine.registry import DETECTORS
from autopilot.records import Finding, Observation, Suspicion, read_metric

if TYPE_CHECKING:
    from autopilot.config.policy import Condition, Policy

# The evidence of a finding that comes out of a test.
TESTED_EVIDENCE = (
    "cause",
    "lasting",
    "unprovoked",
    "overdriven",
    "lr_rise",
    "moved",
    "level",
    "height",
)


class Detector:
    """A rule that reads observations and reports when something is wrong.

    It changes nothing but its own attributes. Keep it pure (no clock, file or randomness), so that
    a replay finds the same. Its attributes are its state: they go back with a rollback, and those
    made of numbers, strings and Python's containers survive a resume.
    """

    class Settings(base.Settings):
        pass

    name: ClassVar[str]
    # The kinds of observation that it is shown. `window` is the step that completes a `Window`,
    # and `sample` one on which memory or activations were sampled.
    sees: ClassVar[tuple[str, ...]] = ("step",)
    evidence: ClassVar[tuple[str, ...]] = ()  # the keys that a policy's `if` can test
    fatal: ClassVar[bool] = False  # when its policies are spent, the run stops
    blocks_update: ClassVar[bool] = False  # whatever the policy, the update is not applied
    names_a_mistake: ClassVar[bool] = False  # in the user's script; later findings cite it
    explains_the_curve: ClassVar[bool] = False  # after that mistake, guesses from a curve mislead
    wants_progress: ClassVar[bool] = False  # a cure must lower the loss, not merely restore it
    rewinds: ClassVar[bool] = True  # its state goes back with a rollback
    priority: ClassVar[int] = 100  # lower looks first; a skipped update is hidden from the rest

    constants: ClassVar[tuple[str, ...]] = ("settings", "run")  # attributes that are not state
    _registry = DETECTORS

    def __init__(self, settings: Any, run: RunStats) -> None:
        self.settings = settings
        self.run = run
        self.reset()

    def reset(self) -> None:
        """Sets the state to that of a new run."""

    def move_baseline(self) -> None:
        """Called when a higher loss has been found to be the data's, and is the new normal."""

    def check(self, seen: Observation) -> Finding | Suspicion | None:
        """Returns what is wrong, as `self.found(...)` builds it, or None."""
        raise NotImplementedError

    def note_policy(self, finding: Finding, policy: "Policy") -> None:
        """Called when a policy is about to act on one of its findings."""

    def has_explained_the_curve(self) -> bool:
        """Whether guesses from a curve mislead, after the mistakes that it has named."""
        return self.explains_the_curve

    def causes_damage(self, finding: Finding) -> bool:
        """Whether the mistake that it has named blows runs up, at whatever rate."""
        return False

    def watches(self) -> tuple[str, ...]:
        """The user's metrics that it reads. Only these are shared between ranks."""
        return ()

    def found(self, seen: Observation, message: str, *advice: str, **evidence: Any) -> Finding:
        """A finding about `seen`, with every evidence key kept as given.

        Only `onset` also has a meaning: as a step, it sends a rollback to before that step.
        """
        onset = evidence.get("onset")
        step = onset if type(onset) is int else None
        return self._finding(seen, message, *advice, evidence=evidence, onset=step)

    def _is_live(self) -> bool:
        """False for a recorded history, whose rows may be many steps or whole epochs."""
        return "trainable" in self.run.setup

    def _finding(
        self, seen: Observation, message: str, *advice: str, evidence: dict[str, Any], **typed: Any
    ) -> Finding:
        """For built-in detectors, which also set the `typed` fields of a `Finding`."""
        return Finding(self.name, seen.step, message, evidence, list(filter(None, advice)), **typed)


class ConditionDetector(Detector):
    """Reports a rule such as `{metric: loss, above: 0.6}` that has held for `patience` values."""

    name = "condition"
    sees = ("step", "eval")
    evidence = ("value",)
    rewinds = False
    priority = 200
    settings: "Condition"

    def reset(self) -> None:
        self.streak = 0

    def watches(self) -> tuple[str, ...]:
        return (self.settings.metric,)

    def check(self, seen: Observation) -> Finding | None:
        rule, schedule = self.settings, self.run.lr
        value = read_metric(seen.metrics, rule.metric)
        if value is None:
            return None
        early = seen.step <= rule.after_step or (
            rule.after_warmup and (schedule.warming_up or schedule.values < 2)
        )
        self.streak = self.streak + 1 if not early and rule.holds(value) else 0
        if self.streak < rule.patience:
            return None
        message = f"{rule.metric} is {value:.4g}, and the rule is {rule.describe(rule.metric)}"
        return Finding(rule.label, seen.step, message, {"value": value})
