"""The results as plain lines, for working on the rules: each miss, and a total for each arm."""

from benchmarks.faults.catalog import JOBS, Case
from benchmarks.faults.scoring import Scores, clean, unprotected
from benchmarks.faults.tables import count, distinct, select

EVENTS_SHOWN = 8


def verdict(case: Case, scores: Scores) -> str:
    """One word. Those in capitals count against the arm."""
    if case.fault == "none":
        return "same" if scores.same_bits(case) else "TOUCHED"
    if scores.worse(case):
        return "WORSE"
    if not scores.hurts(case):
        return "harmless" if scores.rescued(case) else "MISS"
    return "rescued" if scores.rescued(case) else "MISS"


def lines(case: Case, scores: Scores, verbose: bool) -> list[str]:
    """Nothing for a case that went well, unless `verbose`."""
    result, word = scores.results[case], verdict(case, scores)
    if not (verbose or word.isupper()):
        return []
    if case.fault == "none":
        measure = "validation loss" if case.job in JOBS else "score"
        ending = f"{measure} {result.final:.4g}, unwrapped {scores.results[clean(case)].final:.4g}"
    else:
        kept, bare = scores.kept(case), scores.kept(unprotected(case))
        ending = f"from step {result.fault_step}, kept {kept:.1%}, unprotected {bare:.1%}"
    name = f"{case.job} {case.fault} {case.seed} {case.arm}"
    text = [f"{word} {name}: {ending}, {result.steps} steps, {result.cpu_seconds:.1f} s"]
    events = sorted(result.interventions + result.alerts, key=lambda event: event.step)
    for event in events if verbose else events[:EVENTS_SHOWN]:
        text.append(f"    {event.step} {event.summary}" + (f". {event.message}" if verbose else ""))
    if not verbose and len(events) > EVENTS_SHOWN:
        text.append(f"    and {len(events) - EVENTS_SHOWN} more, up to step {events[-1].step}")
    if verbose and result.curve:
        text.append("    validation: " + " ".join(f"{loss:.3g}" for loss in result.curve))
    if result.crash:
        text.append(f"    crashed: {result.crash}")
    return text


def totals(title: str, cases: list[Case], scores: Scores) -> list[str]:
    text = []
    for arm in distinct(cases, "arm"):
        own = select(cases, arm=arm)
        if own[0].fault == "none":
            alerted = count(own, lambda case: bool(scores.results[case].alerts))
            counts = f"same bits {count(own, scores.same_bits)}, alerted {alerted}"
        else:
            hurt = count([case for case in own if scores.hurts(case)], scores.rescued)
            counts = (
                f"rescued {count(own, scores.rescued)}, where the fault hurt {hurt}, "
                f"materially worse {sum(map(scores.worse, own))}"
            )
        seconds = sum(scores.results[case].cpu_seconds for case in own)
        text.append(f"== {title}, {arm}: {counts}; {seconds:.0f} CPU seconds")
    return text
