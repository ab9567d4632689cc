"""One policy of a config: `when` a detector reports, `if` its guards hold, `do` these actions."""

from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    field_validator,
    model_validator,
)

from autopilot.config.settings import Settings, reject, unknown, validate_under
from autopilot.engine.actions import Action
from autopilot.engine.detectors.base import ConditionDetector
from autopilot.engine.detectors.data import MENDING_ACTIONS
from autopilot.engine.registry import ACTIONS, DETECTORS
from autopilot.records import MEASURED

_SIGNS = {"above": ">", "at_least": ">=", "below": "<", "at_most": "<=", "equals": "="}
_ANSWERS_ONLY = {"halve_batch": "oom", **dict.fromkeys(sorted(MENDING_ACTIONS), "data_error")}


class Comparison(Settings):
    """Holds when every bound that is given holds. A missing or NaN value never passes."""

    above: float | None = None
    """Greater than this."""
    at_least: float | None = None
    """This or more."""
    below: float | None = None
    """Less than this."""
    at_most: float | None = None
    """This or less."""
    equals: bool | float | str | None = None
    """Exactly this."""

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if all(getattr(self, bound) is None for bound in _SIGNS):
            raise ValueError(f"give at least one of {', '.join(_SIGNS)}")
        if self.above is not None and self.below is not None and self.above >= self.below:
            raise ValueError(f"nothing is above {self.above:g} and below {self.below:g}")
        return self

    def holds(self, value: Any) -> bool:
        if self.equals is not None and value != self.equals:
            return False
        if not isinstance(value, int | float):
            return self.equals is not None
        return (
            (self.above is None or value > self.above)
            and (self.at_least is None or value >= self.at_least)
            and (self.below is None or value < self.below)
            and (self.at_most is None or value <= self.at_most)
        )

    def describe(self, subject: str) -> str:
        bounds = ((sign, getattr(self, name)) for name, sign in _SIGNS.items())
        return " and ".join(
            f"{subject} {sign} {f'{bound:g}' if isinstance(bound, float) else str(bound).lower()}"
            for sign, bound in bounds
            if bound is not None
        )


class MetricTest(Comparison):
    """A comparison with the latest value of a metric."""

    metric: str = Field(min_length=1)
    """Any observed metric. `perplexity` and `val_perplexity` follow from the losses."""


class Condition(MetricTest):
    """A rule on any metric, used in place of a detector."""

    after_step: NonNegativeInt = 0
    """Hold only after this step."""
    after_warmup: bool = False
    """Hold only once the loop's rate has stopped rising."""
    patience: PositiveInt = 1
    """Values in a row that must pass."""
    name: str | None = None
    """What decisions call it. By default the rule itself, such as `loss > 0.6`."""

    @property
    def label(self) -> str:
        return self.name or (
            self.describe(self.metric)
            + (f" after step {self.after_step}" if self.after_step else "")
            + (" after warm-up" if self.after_warmup else "")
            + (f" {self.patience} times in a row" if self.patience > 1 else "")
        )


# What a guard can test besides the detector's own evidence and the measured metrics.
CIRCUMSTANCES = {
    "step": "the step",
    "learned": "whether the loss has clearly fallen so far",
    "relapses": "rollbacks in a row before this fault, each within 300 steps of the next",
    "mistake": "whether a mistake that blows runs up, such as a missing zero_grad, has been named",
    "lr_jump": "how far the loop's rate leapt above its peak as the fault began or relapsed",
}


def detector_name(value: Any, at: tuple[str, ...] = ()) -> str:
    # YAML reads `.nan` as a number, and people write NaN and loss-spike.
    name = str(value).strip().lower().replace("-", "_").replace(" ", "_")
    if name not in DETECTORS:
        reject(unknown("detector", value, DETECTORS), at)
    return name


def _trigger(value: Any) -> str | Condition:
    if isinstance(value, dict | Condition):
        return Condition.model_validate(value)
    return detector_name(value)


def _action(value: Any) -> Action:
    if isinstance(value, Action):
        return value
    if value is None:
        reject("an action is missing here")
    if isinstance(value, dict) and len(value) != 1:
        reject("write one action to an item, as in [rollback, scale_lr: 0.5]")
    written, given = next(iter(value.items())) if isinstance(value, dict) else (value, None)
    name = str(written).strip().lower().replace("-", "_")
    if name not in ACTIONS:
        if name.partition(":")[0] in ACTIONS:
            reject(f"put a space after the colon in '{written}'")
        reject(unknown("action", written, ACTIONS))
    cls = ACTIONS[name]
    first = next(iter(cls.model_fields), None)
    if given is None or (given is True and first is None):
        if first and cls.model_fields[first].is_required():
            reject(f"{name} needs its {first}, as in `{name}: 0.5`")
        given = {}
    elif not isinstance(given, dict):
        if first is None:
            reject(f"{name} takes no value")
        given = {first: given}
    action: Action = validate_under(str(written), cls, given)
    return action


def _dump_action(action: Action) -> Any:
    settings = action.model_dump(mode="json")
    return {action.name: settings} if settings else action.name


def _guard(value: Any) -> dict[str, Comparison] | MetricTest:
    if isinstance(value, MetricTest) or (isinstance(value, dict) and "metric" in value):
        return MetricTest.model_validate(value)
    if not isinstance(value, dict):
        reject("a guard is a mapping, such as {streak: {at_least: 3}}; it is never code")
    return {
        str(key): validate_under(
            str(key), Comparison, test if isinstance(test, dict | Comparison) else {"equals": test}
        )
        for key, test in value.items()
    }


def _dump(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _dump(item) for key, item in value.items()}
    return value if isinstance(value, str) else value.model_dump(mode="json", exclude_none=True)


Trigger = Annotated[str | Condition, PlainValidator(_trigger), PlainSerializer(_dump)]
Guard = Annotated[
    dict[str, Comparison] | MetricTest, PlainValidator(_guard), PlainSerializer(_dump)
]
Step = Annotated[Action, PlainValidator(_action), PlainSerializer(_dump_action)]


class Trial(Settings):
    """Apply, watch, and undo (weights included) if the run did not get better."""

    steps: PositiveInt = 50
    """How long to watch."""


class Policy(Settings):
    """A detector's policies form a ladder: the first whose guard holds and whose limit is not
    spent acts."""

    when: tuple[Trigger, ...] = Field(min_length=1)
    """A detector, a condition on a metric, or a list of them."""
    if_: tuple[Guard, ...] = Field((), alias="if")
    """Tests on the finding's evidence or on a metric; all must hold."""
    do: tuple[Step, ...] = Field(min_length=1)
    """The actions, in order."""
    limit: PositiveInt | None = None
    """How often it may act before the next policy takes over. See `renew_after`."""
    cooldown: NonNegativeInt | None = None
    """Steps to wait after acting: by default 0, and 100 for a condition that skips no step."""
    trial: Trial | None = None
    """Steps to watch for, after which it is undone unless the run got better."""

    @field_validator("when", "if_", "do", mode="before")
    @classmethod
    def _listed(cls, value: Any, info: Any) -> Any:
        if info.field_name == "do" and isinstance(value, dict):
            return [{name: settings} for name, settings in value.items()]
        if value is None and info.field_name == "if_":
            return ()
        return value if isinstance(value, list | tuple) else [value]

    @field_validator("trial", mode="before")
    @classmethod
    def _trial_steps(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        return {"steps": value} if isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _fits_its_detectors(self) -> Self:
        names = [action.name for action in self.do]
        for trigger in self.when:
            cls = DETECTORS[trigger] if isinstance(trigger, str) else ConditionDetector
            known = [*cls.evidence, *CIRCUMSTANCES, *MEASURED]
            for guard in self.if_:
                for key in guard if isinstance(guard, dict) else ():
                    if key not in known:
                        hint = f" (for a metric of your own, write {{metric: {key}, above: ...}})"
                        reject(unknown(f"{cls.name} evidence", key, known) + hint, at=("if", key))
            for index, action in enumerate(self.do):
                if trigger == "hang" and not action.while_stuck:
                    usable = ", ".join(name for name, a in ACTIONS.items() if a.while_stuck)
                    reject(f"{action.name} cannot run during a hang; use {usable}", ("do", index))
            require_answers(names, trigger, at=("do",))
        if self.trial and {"stop", "restart"} & set(names):
            reject("a policy that ends the run cannot be undone, so it is no trial", ("trial",))
        return self


def require_answers(actions: list[str], trigger: str | Condition, at: tuple[str, ...] = ()) -> None:
    """Rejects an action that reads the evidence of another detector than `trigger`."""
    for action, detector in _ANSWERS_ONLY.items():
        if action in actions and trigger != detector:
            reject(f"{action} answers only {detector}", at)


def trigger_name(trigger: str | Condition) -> str:
    return trigger if isinstance(trigger, str) else trigger.label
