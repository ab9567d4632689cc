"""The object that `pilot.summary()` returns, and how it prints."""

from dataclasses import dataclass, field
from html import escape
from typing import Literal

from autopilot.core.records import Status
from autopilot.journal.timeline import DecisionCount
from autopilot.reports import wording
from autopilot.reports.verdict import RunVerdict, headline

_MAX_LINES = 12  # of warnings, and of the user's metrics
_MAX_INCIDENTS = 6


@dataclass(repr=False)
class Summary:
    """How a run went. Print it, or read its fields."""

    steps: int = 0
    status: Status | Literal["running"] = "running"  # a killed run stays "running"
    message: str = ""  # why it ended
    seconds: float = 0.0
    best_val_loss: float | None = None
    best_step: int | None = None
    final_loss: float | None = None  # of the last step
    mean_step_time: float | None = None  # seconds
    tokens_per_second: float | None = None  # where a `tokens` metric counts each step's tokens
    discarded_steps: int = 0
    restored_step: int | None = None  # whose weights the model has, where its last were discarded
    resumes: int = 0
    interventions: list[DecisionCount] = field(default_factory=list)  # by kind, with their outcomes
    episodes: list[DecisionCount] = field(default_factory=list)  # the same, each fault once
    alerts: list[DecisionCount] = field(default_factory=list)  # decisions that changed nothing
    warnings: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # the user's own, of the model as it is
    metric_steps: dict[str, int] = field(default_factory=dict)  # the step that each is from
    verdict: RunVerdict | None = None

    def headline(self) -> str:
        interventions = sum(counted.count for counted in self.interventions)
        episodes = sum(counted.count for counted in self.episodes)
        return headline(self.status, self.steps, interventions, episodes)

    def figures(self, perplexity: bool = False) -> list[tuple[str, str, str]]:
        """A (label, value, remark) for each number that is known."""
        rows, restored = [], self.restored_step is not None
        final = self.verdict.final.metrics if self.verdict else {}
        if "val_loss" in final:
            ppl = f"perplexity {wording.perplexity(final['val_loss'])}" if perplexity else ""
            rows.append(("final val loss", wording.number(final["val_loss"]), ppl))
        for label, loss, where in (
            ("best val loss", self.best_val_loss, [f"at step {self.best_step or 0:,}"]),
            ("final loss", self.final_loss, ["before the restore"] if restored else []),
        ):
            if loss is not None:
                also = [f"perplexity {wording.perplexity(loss)}"] if perplexity else []
                rows.append((label, wording.number(loss), ", ".join(where + also)))
        if self.mean_step_time is not None:
            rows.append(("mean step time", wording.duration(self.mean_step_time), ""))
        if self.tokens_per_second is not None:
            rows.append(("tokens/s", wording.rate(self.tokens_per_second), ""))
        if self.seconds:
            resumed = wording.plural(self.resumes, "resume") if self.resumes else ""
            rows.append(("run time", wording.duration(self.seconds), resumed))
        if self.discarded_steps:
            kept = f"back to step {self.restored_step:,}" if restored else ""
            rows.append(("discarded", wording.plural(self.discarded_steps, "step"), kept))
        for name in [name for name in self.metrics if name != "tokens"][:_MAX_LINES]:
            when = f"at step {self.metric_steps[name]:,}" if restored else ""
            rows.append((wording.clean(name), wording.metric(name, self.metrics[name]), when))
        return rows

    def rows(self, perplexity: bool = False) -> list[tuple[str, str]]:
        """The lines under the headline, as (label, text). An empty label continues the last."""
        rows = []
        if verdict := self.verdict:
            rows += [
                ("weights", verdict.weights),
                ("verdict", f"{verdict.label}. {verdict.reason}"),
            ]
            rows += _labelled("what happened", verdict.happened, _MAX_INCIDENTS)
            rows += _labelled("next time", verdict.advice, _MAX_LINES)
        for label, value, remark in self.figures(perplexity):
            rows.append((label, f"{value} ({remark})" if remark else value))
        return rows + _labelled("warnings", list(map(wording.clean, self.warnings)), _MAX_LINES)

    def __repr__(self) -> str:
        rows = self.rows()
        width = max((len(label) for label, _ in rows), default=0)
        return "\n".join([self.headline(), *(f"  {key:{width}}  {text}" for key, text in rows)])

    def _repr_html_(self) -> str:
        left = 'style="text-align:left"'
        rows = "".join(
            f"<tr><th {left}>{escape(label)}</th><td {left}>{escape(text)}</td></tr>"
            for label, text in self.rows()
        )
        return f"<p><b>{escape(self.headline())}</b></p><table>{rows}</table>"


def _labelled(label: str, lines: list[str], limit: int) -> list[tuple[str, str]]:
    if len(lines) > limit:
        lines = [*lines[:limit], f"and {len(lines) - limit:,} more, in the journal"]
    return [("" if index else label, line) for index, line in enumerate(lines)]
