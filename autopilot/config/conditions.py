"""The comparisons that a policy's guards and conditions are made of. They are data, not code."""

from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from autopilot.config.settings import Settings

_SIGNS = {"above": ">", "at_least": ">=", "below": "<", "at_most": "<=", "equals": "="}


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
