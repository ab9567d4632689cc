"""What happened in a run so far, in the words that trackers show."""

import re
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from autopilot.core.records import Decision, End, Outcome, Record, Start

TOTAL = "interventions"
COLUMNS = ["step", "detector", "action", "outcome", "finding", "cause", "evidence", "advice"]

_KEPT_DECISIONS = 500
_ENDINGS = {"stopped": "Stopped early", "gave_up": "Gave up"}
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\.")


@dataclass
class _Entry:
    decision: Decision
    outcome: str = ""


class Story:
    """Holds the newest decisions and counts all of them."""

    def __init__(self) -> None:
        self.start: Start | None = None  # the first
        self.end: End | None = None
        self.counts: Counter[str] = Counter({TOTAL: 0})  # by counter name
        self.live = True  # false once nothing more will be published
        self.revision = 0  # rises with each change
        self._by_detector: Counter[str] = Counter()
        self._entries: deque[_Entry] = deque(maxlen=_KEPT_DECISIONS)
        self._superseded: list[_Entry] = []

    def add(self, record: Record) -> bool:
        """False if the record tells nothing new."""
        news = True
        if isinstance(record, Start):
            self.start, self.end = self.start or record, None
            self._superseded = [e for e in self._entries if e.decision.step > record.step]
        elif isinstance(record, End):
            self.end = record
        elif isinstance(record, Decision):
            news = self._add_decision(record)
        elif isinstance(record, Outcome):
            for entry in reversed(self._entries):
                if entry.decision.id == record.decision:
                    entry.outcome = record.verdict.replace("_", " ")
                    break
        else:
            return False
        self.revision += 1
        return news

    def _add_decision(self, decision: Decision) -> bool:
        for entry in self._superseded:  # a resumed run takes the same decision again
            old = entry.decision
            if (old.id, old.step, old.detector) == (decision.id, decision.step, decision.detector):
                entry.decision = decision
                return False
        self._entries.append(_Entry(decision, decision.outcome or ""))
        self.counts[f"decisions/{decision.detector}"] += 1
        if decision.intervention and not decision.dry_run:
            self.counts[TOTAL] += 1
            self._by_detector[decision.detector] += 1
        return True

    @property
    def status(self) -> str:
        return self.end.status if self.end else "running" if self.live else "unknown"

    def headline(self) -> str:
        total = self.counts[TOTAL]
        text = _counted(total, "intervention")
        if total:
            text += f" ({', '.join(f'{name}: {n}' for name, n in self._by_detector.most_common())})"
        if others := self.counts.total() - 2 * total:
            text += f", {_counted(others, 'finding')} only reported"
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
                entry.outcome,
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
        """The headline, then as many of the newest decisions as fit in `limit` characters."""
        linked = "".join(f" · [{label}]({address})" for label, address in links.items())
        head = f"**autopilot: {plain(self.headline())}**{linked}\n"
        if self.end and self.end.message and self.end.status in ("gave_up", "failed"):
            head += f"\n{plain(self.end.message[:400])}\n"
        bullets: list[str] = []
        room = limit - len(head) - 50
        for entry in list(reversed(self._entries))[:20]:
            room -= len(bullet := _bullet(entry)) + 1
            if room < 0:
                break
            bullets.insert(0, bullet)
        if left_out := self.counts.total() - self.counts[TOTAL] - len(bullets):
            bullets.append(f"- and {_counted(left_out, 'earlier decision')}")
        return "\n".join([head, *bullets]).strip()


def action(decision: Decision) -> str:
    done = "; ".join(decision.changes) or ", ".join(decision.actions) or "no action"
    return f"dry run: {done}" if decision.dry_run else done


def cause(decision: Decision) -> str:
    return str(_diagnosis(decision).get("summary", ""))


def plain(text: str) -> str:
    """`text` on one line, with whatever Markdown or HTML would act on written as an entity."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def _bullet(entry: _Entry) -> str:
    decision = entry.decision
    title = f"Step {decision.step:,}, {decision.detector}: {action(decision)[:400]}"
    outcome = f" *({entry.outcome})*" if entry.outcome else ""
    why = " ".join(_sentence(part[:400]) for part in (decision.message, cause(decision)) if part)
    return f"- **{plain(title)}**{outcome}. {plain(why)}"


def _sentence(text: str) -> str:
    if text.split(" ")[0].isalpha():  # not a name such as val_loss
        text = text[0].upper() + text[1:]
    return text.rstrip(".") + "."


def _counted(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'' if number == 1 else 's'}"


def _diagnosis(decision: Decision) -> dict[str, Any]:
    diagnosis = decision.evidence.get("diagnosis")
    return diagnosis if isinstance(diagnosis, dict) else {}


def _evidence(decision: Decision) -> str:
    return ", ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={str(value)[:200]}"
        for name, value in decision.evidence.items()
        if name != "diagnosis"
    )
