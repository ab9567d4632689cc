"""The detector behind a condition on a metric, as in `when: {metric: loss, above: 0.6}`."""

from autopilot.config.conditions import Condition
from autopilot.engine.detectors.base import Detector
from autopilot.records import Finding, Observation, read_metric


class ConditionDetector(Detector):
    """Reports when its condition has held for `patience` values in a row."""

    name = "condition"
    sees = ("step", "eval")
    evidence = ("value",)
    rewinds = False
    priority = 200
    settings: Condition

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
