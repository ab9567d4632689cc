"""Parses one line of a training script's console output into named numbers.

It knows no trainer. A value is a number after a name, as in `loss: 2.5`, `loss=2.5`, `loss 2.5`
or `'loss': '2.5'`. A counter is a bare `10/400`, as progress bars print.
"""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from autopilot.history.readers import names, numbers

_MAX_LINE = 10_000  # characters; longer lines are dumps of data
_MAX_NAME_WORDS = 6

_NON_FINITE = r"(?<!of\ )(?:nan|inf(?:inity)?)(?!\w)"  # but not in "number of nan iterations"
_NUMBER = rf"[-+]?(?:(?:\d+(?:,\d+)*(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|{_NON_FINITE})"
_TOKEN = re.compile(
    rf"""(?<![\w.@/-])(?:
        (?P<clock>\d+(?:[-/]\d+){{2}}(?:T[\d:.,]+)?|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?(?![\d/]))
      | (?P<number>{_NUMBER})
        (?:\s*(?:/|\ of\ )\s*(?P<total>\d+(?:,\d{{3}})*(?![\d.])|\?|unknown))?
        (?P<unit>%|[a-zµ]+(?:/[a-z]+)?)?
        (?:\ \((?P<mean>{_NUMBER})\))?)""",
    re.VERBOSE | re.IGNORECASE,
)
# Before a value: the end of its name, then perhaps `:` or `=`, a quote, a bracket or `tensor(`.
_LEAD_IN = re.compile(
    r"""(?:\ is|\ of)?['"\]]?\s*[:=]?\s*\#?(?:(?:tensor|array|np\.float\d+)\()?['"\[]?\s*$"""
)
_SEPARATOR = re.compile(r"""[|,;:={}\[\]'"<>\t*#]|\s-+\s|-{2,}|\.\s|\.{2,}|^\s*\)|\((?![^()]*\))""")
_BLANKS = re.compile(r"\s+")  # squeezed first, since `_LEAD_IN` backtracks over long runs of them
_LOG_LEVEL = re.compile(r".*\b(?:INFO|DEBUG|WARNING)\b")
_NAME = re.compile(r"[^\W\d_][\w ./@()%-]*$")
_COUNTED = re.compile(r"(?:^|(?<!per) )((?:global )?step|iter|iteration|epoch|batch)$", re.I)


@dataclass(slots=True)
class ConsoleLine:
    """What one line holds."""

    values: dict[str, float | str] = field(default_factory=dict)  # text where it reads two ways
    step: float | None = None
    step_total: str | None = None  # the 400 of `step 10/400`
    epoch: float | None = None
    counters: list[tuple[float, str]] = field(default_factory=list)  # each count and its total


def parse_line(text: str) -> ConsoleLine:
    line = ConsoleLine()
    text = text[:_MAX_LINE].replace("\u2212", "-").replace("\u00a0", " ")
    phase = ""  # such as "val", after a word that says that the values from there on are held out
    steps: list[tuple[names.Rank, float, str | None]] = []
    end = 0
    for token in _TOKEN.finditer(text):
        before, end = text[end : token.start()], token.end()
        name, named_phase = _read_name(before[-200:])
        phase = phase if named_phase is None else named_phase
        if token["clock"]:
            continue
        step_rank = names.rank(name.removeprefix("valid_"), "step")  # fairseq's valid_num_updates
        is_epoch = names.rank(name, "epoch")
        if step_rank or is_epoch or (token["total"] and not name):
            count = float(token["number"].replace(",", ""))
            if token["unit"]:  # as in "step 25ms"
                continue
            if step_rank:
                steps.append((step_rank, count, token["total"]))
            elif is_epoch:
                line.epoch = count
            else:
                line.counters.append((count, token["total"]))
        elif name and not token["total"]:
            if phase and not names.words(name) & names.PHASES:
                name = names.in_phase(name, phase)
            # A validation loop prints each batch's value, then the mean so far in brackets.
            written = token["mean"] if phase and token["mean"] else token["number"]
            value = numbers.parse(written + ("%" if token["unit"] == "%" else ""))
            if value is not None:
                line.values.setdefault(name, value)
    if steps:
        # Of equals the last is taken: fairseq's `update` counts epochs, and `num_updates` steps.
        _, line.step, line.step_total = min(reversed(steps), key=lambda step: step[0])
    return line


@lru_cache(maxsize=4096)
def _read_name(before: str) -> tuple[str, str | None]:
    """Splits the text before a number into the number's name, and the phase that it announces.

    The phase is a word such as "val", empty for training, and None where the text names neither.
    """
    text = _BLANKS.sub(lambda blanks: "\t" if "\t" in blanks[0] else " ", before)
    text = _LEAD_IN.sub("", _LOG_LEVEL.sub("", text), count=1)
    *context, last = _SEPARATOR.split(text)
    found = _NAME.search(last)
    name = " ".join(found[0].split()).removesuffix(" value") if found else ""
    if counted := _COUNTED.search(name):  # "validation loss at iteration" names a step
        context.append(name[: counted.start()])
        name = counted[1]
    elif names.words(name) <= names.PHASES:
        context.append(name)
        name = ""
    elif name.count(" ") >= _MAX_NAME_WORDS:
        name = ""
    phase = None
    for word in re.findall(r"[^\W\d_]+", " ".join(p for p in context if not _is_path(p)).lower()):
        if word in names.HELD_OUT:
            phase = word
        elif word in names.TRAINING:
            phase = ""
    return name, phase


def _is_path(text: str) -> bool:
    """A logger may print `eval.py` or `/data/test/`, which says nothing about the values."""
    return "/" in text or ".py" in text
