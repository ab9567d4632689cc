"""What happened in a run so far, in the words that trackers show."""

import re
from collections import Counter, deque
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from autopilot.core.records import Decision, End, Outcome, Record, Start

TOTAL = "interventions"
COLUMNS = ["step", "detector", "action", "outcome", "finding", "cause", "evidence", "advice"]

_KEPT_DECISIONS = 500
_LISTED_EPISODES = 20
_ENDINGS = {"stopped": "Stopped early", "gave_up": "Gave up"}
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\.")


@dataclass
class _Entry:
    decision: Decision
    outcome: Outcome | None = None
    superseded: bool = False  # a resume went back to before it

    @property
    def persisted(self) -> bool:
        return self.outcome is not None and self.outcome.persisted(self.decision)

    @property
    def result(self) -> str:
        if self.superseded:
            return "superseded by a resume"
        if self.decision.gave_up and self.decision.acted:
            return "gave up"
        if self.persisted:
            return "persisted"
        if self.outcome is None or self.outcome.is_moot(self.decision):
            return ""
        return self.outcome.verdict.replace("_", " ")


@dataclass
class _Totals:
    interventions: Counter[str] = field(default_factory=Counter)  # by detector
    episodes: int = 0
    reported: int = 0  # alerts and dry runs

    def add(self, entry: _Entry) -> None:
        if entry.superseded:
            return
        if entry.decision.acted:
            self.interventions[entry.decision.detector] += 1
            self.episodes += not entry.persisted
        else:
            self.reported += 1


class TrackerSummary:
    """Holds the newest decisions and counts all of them."""

    def __init__(self) -> None:
        self.end: End | None = None
        self.counts: Counter[str] = Counter({TOTAL: 0})  # by counter name; they never fall
        self.live = True  # false once nothing more will be published
        self.revision = 0  # rises with each change
        self._entries: deque[_Entry] = deque()
        self._earlier = _Totals()  # of the entries that are no longer held
        self._repeatable: dict[tuple[int, int, str], _Entry] = {}

    def add(self, record: Record) -> bool:
        """False if the record tells nothing new."""
        news = True
        if isinstance(record, Start):
            self._resume(record)
        elif isinstance(record, End):
            self.end = record
        elif isinstance(record, Decision):
            news = self._add_decision(record)
        elif isinstance(record, Outcome):
            for entry in reversed(self._entries):
                if entry.decision.id == record.decision and not entry.superseded:
                    entry.outcome = record
                    break
        else:
            return False
        self.revision += 1
        return news

    def _resume(self, start: Start) -> None:
        self.end = None
        for entry in self._entries:
            entry.superseded |= entry.decision.id > start.decisions
            if entry.superseded or (entry.outcome and entry.outcome.step > start.step):
                entry.outcome = None
        self._repeatable = {_identity(e.decision): e for e in self._entries if e.superseded}

    def _add_decision(self, decision: Decision) -> bool:
        if entry := self._repeatable.pop(_identity(decision), None):
            entry.decision, entry.superseded = decision, False
            return False
        self._entries.append(entry := _Entry(decision))
        if len(self._entries) > _KEPT_DECISIONS:
            self._earlier.add(self._entries.popleft())
        self.counts[f"decisions/{decision.detector}"] += 1
        self.counts[TOTAL] += entry.decision.acted
        return True

    @property
    def status(self) -> str:
        return self.end.status if self.end else "running" if self.live else "unknown"

    def headline(self) -> str:
        totals = deepcopy(self._earlier)
        for entry in self._entries:
            totals.add(entry)
        by_detector = totals.interventions
        text = _counted(by_detector.total(), "intervention")
        if by_detector:
            text += f" ({', '.join(f'{name}: {n:,}' for name, n in by_detector.most_common())})"
        if 0 < totals.episodes < by_detector.total():
            text += f" in {_counted(totals.episodes, 'episode')}"
        if totals.reported:
            text += f", {_counted(totals.reported, 'finding')} only reported"
        if self.end is None:
            return text[0].upper() + text[1:] + (" so far" if self.live else "")
        ending = _ENDINGS.get(self.end.status, self.end.status.capitalize())
        return f"{ending} at step {self.end.step:,} with {text}"

    def table(self) -> list[list[Any]]:
        """A row of `COLUMNS` for each decision."""
        return [
            [
                decision.step,
                decision.detector,
                action(decision),
                entry.result,
                decision.message,
                cause(decision),
                _evidence(decision),
                " ".join(
                    dict.fromkeys([*_diagnosis(decision).get("advice", []), *decision.advice])
                ),
            ]
            for entry in self._entries
            for decision in [entry.decision]
        ]

    def markdown(self, links: dict[str, str], limit: int) -> str:
        """The headline, then as many of the newest episodes as fit in `limit` characters."""
        linked = "".join(f" · [{label}]({address})" for label, address in links.items())
        head = f"**autopilot: {plain(self.headline())}**{linked}\n"
        if self.end and self.end.message and self.end.status in ("gave_up", "failed"):
            head += f"\n{plain(self.end.message[:400])}\n"
        bullets: list[str] = []
        room, left_out = limit - len(head) - 50, self.counts.total() - self.counts[TOTAL]
        for episode in self._episodes()[::-1][:_LISTED_EPISODES]:
            room -= len(bullet := _bullet(episode)) + 1
            if room < 0:
                break
            bullets.insert(0, bullet)
            left_out -= len(episode)
        if left_out:
            bullets.append(f"- and {_counted(left_out, 'earlier decision')}")
        return "\n".join([head, *bullets]).strip()

    def _episodes(self) -> list[list[_Entry]]:
        episodes: list[list[_Entry]] = []
        for entry in self._entries:
            if episodes and episodes[-1][-1].persisted and not entry.superseded:
                episodes[-1].append(entry)
            else:
                episodes.append([entry])
        return episodes


def action(decision: Decision) -> str:
    done = "; ".join(decision.changes) or ", ".join(decision.actions) or "no action"
    return f"dry run: {done}" if decision.dry_run else done


def cause(decision: Decision) -> str:
    return str(_diagnosis(decision).get("summary", ""))


def plain(text: str) -> str:
    """`text` on one line, with whatever Markdown or HTML would act on written as an entity."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def _identity(decision: Decision) -> tuple[int, int, str]:
    """Equal where a resumed run takes the same decision again."""
    return decision.id, decision.step, decision.detector


def _bullet(episode: list[_Entry]) -> str:
    first, decision, result = episode[0].decision, episode[-1].decision, episode[-1].result
    done = []
    for words, alike in groupby(action(entry.decision) for entry in episode):
        times = len(list(alike))
        done.append(words if times == 1 else f"{words} ({times:,} times)")
    where = f"Step {first.step:,}"
    if first.step != decision.step:
        where = f"Steps {first.step:,}-{decision.step:,}"
    title = f"{where}, {decision.detector}: {', then '.join(done)[:400]}"
    outcome = f" *({result})*" if result else ""
    why = " ".join(_sentence(part[:400]) for part in (decision.message, cause(decision)) if part)
    return f"- **{plain(title)}**{outcome}. {plain(why)}"


def _sentence(text: str) -> str:
    if text.split(" ")[0].isalpha():  # not a name such as val_loss
        text = text[0].upper() + text[1:]
    return text.rstrip(".") + "."


def _counted(number: int, noun: str) -> str:
    return f"{f'{number:,}' if number else 'no'} {noun}{'' if number == 1 else 's'}"


def _diagnosis(decision: Decision) -> dict[str, Any]:
    diagnosis = decision.evidence.get("diagnosis")
    return diagnosis if isinstance(diagnosis, dict) else {}


def _evidence(decision: Decision) -> str:
    return ", ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={str(value)[:200]}"
        for name, value in decision.evidence.items()
        if name != "diagnosis"
    )
