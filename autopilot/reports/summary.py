"""A run in a few lines."""

from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Literal

from autopilot.core.records import MEASURED, Note, Status
from autopilot.reports import wording
from autopilot.reports.series import LAST, Series
from autopilot.reports.tally import Tally

if TYPE_CHECKING:
    from autopilot.reports.run_summary import RunSummary

_MAX_LINES = 12  # of warnings, and of the user's metrics
_ENDINGS = {
    "finished": "Finished after",
    "stopped": "Stopped early after",
    "gave_up": "Gave up after",
    "failed": "Failed after",
    "interrupted": "Interrupted after",
    "running": "Not ended after",
}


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
    interventions: list[Tally] = field(default_factory=list)  # by kind, with their outcomes
    episodes: list[Tally] = field(default_factory=list)  # the same, counting each fault once
    alerts: list[Tally] = field(default_factory=list)  # decisions that changed nothing
    warnings: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # the user's own, of the model as it is
    metric_steps: dict[str, int] = field(default_factory=dict)  # the step that each is from

    def headline(self) -> str:
        ending = f"{_ENDINGS.get(self.status, 'Ended after')} {wording.plural(self.steps, 'step')}"
        count = sum(tally.count for tally in self.interventions)
        if not count:
            return f"{ending}, with no intervention"
        episodes = sum(tally.count for tally in self.episodes)
        grouped = f" in {wording.plural(episodes, 'episode')}" if 0 < episodes < count else ""
        return f"{ending}, with {wording.plural(count, 'intervention')}{grouped}"

    def figures(self, perplexity: bool = False) -> list[tuple[str, str, str]]:
        """(label, value, remark) for each number that is known."""
        rows, restored = [], self.restored_step is not None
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
        """(label, text); a label is empty where the one above goes on."""
        rows = [("reason", wording.clean(self.message))] if self.message else []
        for label, value, remark in self.figures(perplexity):
            rows.append((label, f"{value} ({remark})" if remark else value))
        warnings = [wording.clean(warning) for warning in self.warnings[:_MAX_LINES]]
        if len(self.warnings) > _MAX_LINES:
            warnings.append("and more, in the journal")
        for label, lines in (
            ("interventions", map(wording.tallied, self.episodes)),
            ("alerts", map(wording.tallied, self.alerts)),
            ("warnings", warnings),
        ):
            rows += [("" if index else label, line) for index, line in enumerate(lines)]
        return rows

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


def summarise(digest: "RunSummary") -> Summary:
    series, tallies = digest.series(), digest.events.tallies()
    step_time = series["step_time"].mean() if "step_time" in series else None
    tokens = series["tokens"].mean() if "tokens" in series else None
    best_val_loss, best_step = digest.best or (None, None)
    notes = (event.record for event in digest.events.in_order())
    warnings = (n.message for n in notes if isinstance(n, Note) and n.topic == "warning")
    discarded = digest.discarded
    restored = discarded[-1][0] if discarded and discarded[-1][1] >= digest.steps else None
    own = {name: _reading(one, restored) for name, one in series.items() if name not in MEASURED}
    return Summary(
        steps=digest.steps,
        status=digest.end.status if digest.end else "running",
        message=digest.end.message if digest.end else "",
        seconds=digest.seconds,
        best_val_loss=best_val_loss,
        best_step=best_step,
        final_loss=series["loss"].last if "loss" in series else None,
        mean_step_time=step_time,
        tokens_per_second=tokens / step_time if tokens and step_time else None,
        discarded_steps=sum(last - first for first, last in discarded),
        restored_step=restored,
        resumes=digest.resumes,
        interventions=[t for t in tallies if t.intervention and not t.dry_run],
        episodes=[t for t in digest.events.episodes() if t.intervention and not t.dry_run],
        alerts=[t for t in tallies if t.dry_run or not t.intervention],
        warnings=list(dict.fromkeys(warnings)),
        metrics={name: value for name, (_, value) in own.items()},
        metric_steps={name: step for name, (step, _) in own.items()},
    )


def _reading(series: Series, restored: int | None) -> tuple[int, float]:
    """The step and value that describe the restored model, or else the last."""
    if restored is not None:
        # What is observed between two updates, unless as validation, goes with the second.
        for step in (restored, restored + 1):
            if (value := series.at(step)) is not None:
                return step, value
    return int(series.buckets()[LAST].max()), series.last
