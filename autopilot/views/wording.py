"""Formats numbers, names and decisions as text, so that every view words them alike."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from autopilot.engine.registry import DETECTORS
from autopilot.journal.timeline import DecisionCount, Event
from autopilot.records import Decision, Finding, Start
from autopilot.redact import printable, redact

_MAX_TEXT = 2000
_MAX_PART = 400  # characters of a message or a cause within a longer text
_MAX_ITEMS = 8
# The built-in detectors' evidence that adds to their messages. The rest is for policies to test.
_EVIDENCE = {
    "cause": "put down to",
    "lasting": "counts as damage",
    "overdriven": "came with the first updates",
    "unprovoked": "not caused by the updates",
    "data_at_fault": "older weights fail too",
    "others_gained": "another metric has improved",
    "tested_snapshot": "compared with step",
    "moved": "weights' movement (usual: 1)",
    "streak": "steps in a row",
    "loss": "loss",
    "grad_norm": "gradient norm",
    "loss_scale": "loss scale",
    "names": "concerns",
    "where": "where",
    "line": "your line",
    "rank": "rank",
    "stacks": "stacks are in",
    "workers": "loader workers",
    "host_memory": "bytes in use",
    "host_free": "bytes free",
}


def clean(text: object) -> str:
    """`text` on one line, with control characters spelled out and credentials removed."""
    line = redact(str(text))[: 2 * _MAX_TEXT]  # redacted first: a cut URI may lack its @
    line = printable(re.sub(r"[\t\r\n]+", " ", line))
    return line if len(line) <= _MAX_TEXT else line[:_MAX_TEXT] + "..."


def shorten(text: object, limit: int = _MAX_PART) -> str:
    """`clean(text)` in at most `limit` characters. It cuts between words, never in a number."""
    line = clean(text)
    if len(line) <= limit:
        return line
    head, space, _ = line[: limit - 2].rpartition(" ")
    return (head if space else line[: limit - 3]).rstrip(" ,;:") + "..."


def sentence(text: str) -> str:
    """`text` with a full stop, and with a capital unless it opens with a name such as val_loss."""
    if text.partition(" ")[0].rstrip(",").isalpha():
        text = text[0].upper() + text[1:]
    return text if text.endswith((".", "!", "?")) else f"{text}."


def listed(items: list[str]) -> str:
    """For example `a, b and c`."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def encodable(text: str, encoding: str) -> str:
    return text.encode(encoding, "backslashreplace").decode(encoding)


def number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    if value == 0 or 1e-3 <= abs(value) < 1000:
        return f"{value:.4g}"
    mantissa, exponent = f"{value:.2e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def rate(value: float) -> str:
    for scale, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= scale:
            return f"{value / scale:.1f}{suffix}"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return number(seconds)
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 59.5:
        return f"{seconds:.2g} s"
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d {hour:02}h"
    return f"{hour}h {minute:02}m" if hour else f"{minute}m {second:02}s"


def size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.0f} MiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span(first: int, last: int) -> str:
    return f"step {first:,}" if first == last else f"steps {first:,}-{last:,}"


def perplexity(loss: float) -> str:
    return number(math.inf if loss > 700 else math.exp(loss))


def metric(name: str, value: float) -> str:
    """A metric's value as text. An accuracy between 0 and 1 is shown as a percentage."""
    return f"{value:.1%}" if name.endswith("accuracy") and 0 <= value <= 1 else number(value)


def value_of(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return number(value)
    if isinstance(value, Mapping):
        return " ".join(f"{clean(key)}={value_of(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        more = [f"and {len(value) - _MAX_ITEMS} more"] if len(value) > _MAX_ITEMS else []
        return ", ".join([*map(value_of, value[:_MAX_ITEMS]), *more])
    return clean(value)


def pairs(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """A nested mapping as (dotted key, formatted value), without the empty values."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from pairs(value, f"{prefix}{key}.")
        elif value is not None and (text := value_of(value)):
            yield clean(f"{prefix}{key}"), text


def diagnosis(about: Decision | Finding) -> Mapping[str, Any]:
    found = about.evidence.get("diagnosis")
    return found if isinstance(found, Mapping) else {"summary": found}


def cause(about: Decision | Finding) -> str:
    return clean(diagnosis(about).get("summary") or "")


def evidence(about: Decision | Finding) -> list[tuple[str, str]]:
    """The evidence as (label, value). That of a user's own detector keeps its names."""
    found = {key: value for key, value in about.evidence.items() if key != "diagnosis"}
    if getattr(DETECTORS.get(about.detector), "__module__", "").startswith("autopilot."):
        known = ((label, found.get(key)) for key, label in _EVIDENCE.items())
        found = {label: value for label, value in known if value is not False}
    return list(pairs(found))


def advice(about: Decision | Finding) -> list[str]:
    """The diagnosis's advice, then the detector's.

    The detector has seen only the curves, so its guesses are left out once the diagnosis has found
    the source of the fault. A known mistake that may be the cause goes before both, and stands
    alone if it is one that ruins a run at any rate, or has replaced the detector's guesses.
    """
    cited = about.advice[:1] if "known_mistakes" in about.evidence else []
    ruinous = isinstance(about, Decision) and about.guard_inputs.get("mistake")
    if cited and (ruinous or about.advice == cited):
        return list(map(clean, cited))
    found = diagnosis(about).get("advice") or []
    lines = [*(found if isinstance(found, list | tuple) else [found])]
    lines += [] if lines and diagnosis(about).get("source") else about.advice
    return list(dict.fromkeys(map(clean, [*cited, *lines])))


def done(decision: Decision) -> str:
    """What a decision did, in words."""
    return clean("; ".join(decision.changes) or ", ".join(decision.actions) or "nothing")


def occasion(detector: str, first: int, last: int) -> str:
    """When a decision was taken. A death is decided on after the restart, and names its step."""
    return "" if detector == "job_died" else span(first, last)


def words(name: str) -> str:
    """A name such as `no_effect` or `loss_spike`, with spaces."""
    return clean(name).replace("_", " ")


def outcome(event: Event) -> str:
    """A decision's outcome in words. It is empty while there is none."""
    if not (judged := event.outcome):
        return ""
    if judged.persisted(event.decision):
        return "the fault persisted"
    if "stop" in event.decision.actions:  # its message only repeats the action
        return words(judged.verdict)
    text = f"{words(judged.verdict)} at step {judged.step:,}"
    return f"{text}: {clean(judged.message)}" if judged.message else text


def setup(start: Start) -> str:
    """What was trained, for example `GPT, 124.0M parameters, AdamW, cuda:0, 8 ranks`."""
    parameters, ranks = start.setup.get("parameters"), start.setup.get("world_size")
    parts = (
        start.setup.get("model"),
        f"{rate(parameters)} parameters" if isinstance(parameters, int) else None,
        start.setup.get("optimizer"),
        start.setup.get("device"),
        f"{ranks} ranks" if isinstance(ranks, int) and ranks > 1 else None,
    )
    return ", ".join(value_of(part) for part in parts if part)


def verdicts(counted: DecisionCount) -> str:
    """The outcomes of counted decisions, for example `3 recovered, 1 no effect`."""
    if counted.count == 1:
        return "".join(map(words, counted.outcomes))
    return ", ".join(f"{times:,} {words(name)}" for name, times in counted.outcomes.items())
