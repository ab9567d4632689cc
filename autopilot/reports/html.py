"""Writes the HTML report: one self-contained page with the verdict, charts and decisions."""

import tempfile
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import orjson

from autopilot.core.errors import AutopilotError
from autopilot.core.records import MEASURED, Note, Start
from autopilot.journal import FILE_NAME
from autopilot.reports import wording
from autopilot.reports.html_config import config_lines
from autopilot.reports.html_episodes import cards_and_marks
from autopilot.reports.run_summary import RunSummary
from autopilot.reports.series import BAD, FIRST, HIGH, LAST, LOW, Floats, Series, means, middles

_MAX_OWN_CHARTS = 8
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


def write_report(run: RunSummary, out: Path, name: str | None = None) -> None:
    """Writes the report to `out` in one move, so that a reader never sees half a page.

    `name` is the run's. A report that is written into a run folder takes the folder's by default.
    """
    out = Path(out)
    if name is None and out.with_name(FILE_NAME).exists():
        name = out.absolute().parent.name
    page = render(run, name or "")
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


def render(run: RunSummary, name: str = "") -> str:
    summary, events = run.summary(), run.timeline.in_order()
    cards, marks = cards_and_marks(run.timeline)
    data = {
        "steps": summary.steps,
        "charts": _charts(run.series()),
        "discarded": run.discarded,
        "resumes": [e.record.step for e in events[1:] if isinstance(e.record, Start)],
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
        resumed=bool(data["resumes"]),
        cards=cards,
        notes=[
            (f"{note.step:,}", note.topic, wording.clean(note.message))
            for note in (event.record for event in events)
            if isinstance(note, Note) and note.topic != "checkpoint"
        ],
        config=list(config_lines(start.config)) if start else [],
        # With no "<" in it, nothing in the data can end its script element.
        data=orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY).decode().replace("<", "\\u003c"),
        asset=_asset,
    )


def _charts(series: dict[str, Series]) -> list[dict[str, Any]]:
    own = [name for name in series if name not in MEASURED][:_MAX_OWN_CHARTS]
    layout = [*_CHARTS, *_MORE_CHARTS, *((wording.clean(name), "", (name,)) for name in own)]
    return [
        {
            "title": title,
            "unit": unit,
            "more": index >= len(_CHARTS),
            "series": [_curve(name, series[name].buckets()) for name in names if name in series],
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


@cache
def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", *name.split("/")).read_text(encoding="utf-8")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(_asset("report.html.jinja"))
