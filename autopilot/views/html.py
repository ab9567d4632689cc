"""Writes the HTML report: one self-contained page with the verdict, charts and decisions."""

import io
import tempfile
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import orjson
from ruamel.yaml import YAML

from autopilot.errors import AutopilotError
from autopilot.journal import FILE_NAME
from autopilot.journal.timeline import DecisionCount, Event, Timeline
from autopilot.records import Decision, Start
from autopilot.redact import redact_within
from autopilot.views import wording
from autopilot.views.curves import BAD, FIRST, HIGH, LAST, LOW, Floats, Series, means, middles
from autopilot.views.repeats import group_episodes
from autopilot.views.report import RunReport

_MAX_OWN_CHARTS = 12
_CHARTS = (  # title, unit, and the metrics it draws
    ("Loss", "", ("loss", "val_loss")),
    ("Gradient norm", "", ("grad_norm", "clip_norm")),
    ("Learning rate", "", ("lr", "scheduled_lr")),
    ("Loss scale", "", ("loss_scale",)),
    ("Memory", "bytes", ("host_memory", "device_memory")),
)
_MORE_CHARTS = (
    ("Step time", "seconds", ("step_time",)),
    ("Dead units", "", ("dead_fraction",)),
)

_FULL_REPEATS = 5
_MAX_EARLIER = 5  # of an episode's earlier decisions, the latest so many are listed
_MAX_MEMBERS = 20  # the most episodes listed on a card that stands for several
_MAX_FACTS = 60
_TONES = {"recovered": "good", "worse": "bad", "gave_up": "bad"}


def write_report(run: RunReport, out: Path, name: str | None = None) -> None:
    """Writes the report to `out` in one move, so that a reader never sees half a page.

    `name` is the run's. A report that is written into a run folder takes the folder's by default.
    """
    if name is None and out.with_name(FILE_NAME).exists():
        name = out.absolute().parent.name
    page = _render(run, name or "")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if out.is_symlink() or (out.exists() and not out.is_file()):  # such as /dev/stdout
            out.write_text(page, encoding="utf-8")
            return
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".report-") as folder:
            draft = Path(folder, out.name)
            draft.write_text(page, encoding="utf-8")
            draft.replace(out)
    except OSError as error:
        raise AutopilotError(f"cannot write the report to {out}: {error.strerror}") from None


def _render(run: RunReport, name: str) -> str:
    summary, events = run.summary(), run.timeline.in_order()
    cards, marks = _cards_and_marks(run.timeline)
    own = list(summary.metrics)
    restarts = {mark["step"] - 1 for mark in marks if mark["label"] == "job_died"}
    resumes = [event.record.step for event in events[1:] if isinstance(event.record, Start)]
    data = {
        "steps": summary.steps,
        "charts": _charts(run.series(), own[:_MAX_OWN_CHARTS]),
        "discarded": run.discarded,
        "resumes": [step for step in resumes if step not in restarts],  # those have their mark
        "marks": marks,
    }
    start = run.start
    return _template().render(
        name=wording.clean(name),
        run=f"id {wording.clean(start.run_id)[:8]}" if start else "",
        setup=wording.setup(start) if start else "",
        date=_date(start.time) if start else "",
        version=wording.clean(start.version) if start else "",
        verdict=summary.verdict,
        figures=summary.figures(run.wants_perplexity),
        uncharted=wording.value_of(own[_MAX_OWN_CHARTS:]),
        resumed=bool(data["resumes"]),
        cards=cards,
        notes=[
            (f"{note.step:,}", note.topic, wording.clean(note.message))
            for note in run.timeline.notes()
            if note.topic != "checkpoint"
        ],
        config=_as_yaml(start.config) if start else "",
        # With no "<" in it, nothing in the data can end its script element.
        data=orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY).decode().replace("<", "\\u003c"),
        asset=_asset,
    )


def _charts(series: dict[str, Series], own: list[str]) -> list[dict[str, Any]]:
    layout = [*_CHARTS, *_MORE_CHARTS, *((wording.clean(name), "", (name,)) for name in own)]
    return [
        {
            "title": title,
            "unit": unit,
            "more": index >= len(_CHARTS),
            "series": [
                _curve(name, series[name].even_buckets()) for name in names if name in series
            ],
        }
        for index, (title, unit, names) in enumerate(layout)
        if any(name in series for name in names)
    ]


def _curve(name: str, buckets: Floats) -> dict[str, Any]:
    """One chart line as JSON data, in single precision, which halves the size of the page."""

    def single(values: Floats) -> Any:
        limit = np.finfo(np.float32).max
        return values.clip(-limit, limit).astype(np.float32)

    curve = {
        "name": wording.clean(name),
        "step": middles(buckets),
        "mean": single(means(buckets)),
        "bad": middles(buckets)[buckets[BAD] > 0],
    }
    if (buckets[LAST] > buckets[FIRST]).any():
        curve |= {"low": single(buckets[LOW]), "high": single(buckets[HIGH])}
    return curve


def _date(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC" if moment else ""


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(_asset("report.html.jinja"))


def _cards_and_marks(timeline: Timeline) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The template's data for the cards, and the script's data for the marks."""
    cards, marks = [], []
    for number, episodes in enumerate(group_episodes(timeline, _FULL_REPEATS), 1):
        group = [episode.last for episode in episodes]
        total = timeline.count_group(group, episodes=True)
        body = _several(group, total) if total.count > 1 else _single(group[0], episodes[0].earlier)
        cards.append(_heading(group[0], total) | body)
        marks += [
            _mark(event.decision, number if event is episode.last else None)
            for episode in episodes
            if not episode.last.superseded
            for event in (*episode.earlier, episode.last)
        ]
    return cards, marks


def _mark(decision: Decision, card: int | None) -> dict[str, Any]:
    """A line on the charts. With a card's number, it also gets a button that leads there."""
    label = wording.clean(decision.detector)
    return {"step": decision.step, "card": card, "label": label, "acted": decision.acted}


def _heading(event: Event, total: DecisionCount) -> dict[str, Any]:
    decision = event.decision
    restored = decision.restored_step
    return {
        "detector": wording.words(decision.detector),
        "where": wording.occasion(decision.detector, total.first_step, total.last_step),
        "first": total.first_step if restored is None else min(restored, total.first_step),
        "last": total.last_step,
        "acted": decision.acted,
        "dry_run": decision.dry_run,
        "superseded": event.superseded,
    }


def _single(event: Event, earlier: list[Event]) -> dict[str, Any]:
    diagnosis = wording.diagnosis(event.decision)
    details = {key: value for key, value in diagnosis.items() if key not in ("summary", "advice")}
    # Their outcome is always that the fault persisted.
    listed = [_decision(one) | {"verdict": "", "outcome": ""} for one in earlier[-_MAX_EARLIER:]]
    return _decision(event) | {
        "details": list(wording.pairs(details))[:_MAX_FACTS],
        "advice": wording.advice(event.decision),
        "earlier": listed,
        "unlisted": sum(event.after.values()) - len(listed),
    }


def _several(group: list[Event], total: DecisionCount) -> dict[str, Any]:
    members = [_decision(event) for event in group[-_MAX_MEMBERS:]]
    return {
        "message": f"{total.count:,} more like the ones before.",
        "outcome": wording.verdicts(total),
        "members": members,
        "unlisted": total.count - len(members),
    }


def _decision(event: Event) -> dict[str, Any]:
    decision = event.decision
    verdict = "gave_up" if decision.gave_up else event.verdict or ""
    return {
        "step": f"{decision.step:,}",
        "message": wording.clean(decision.message),
        "action": wording.done(decision),
        "cause": wording.cause(decision),
        "evidence": wording.evidence(decision)[:_MAX_FACTS],
        "verdict": wording.words(verdict),
        "tone": _TONES.get(verdict, "warn"),
        "outcome": wording.outcome(event),
    }


def _as_yaml(config: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe"), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(redact_within(config), text)
    return text.getvalue()
