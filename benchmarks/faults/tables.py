"""The results, as Markdown."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median

from benchmarks.faults.catalog import JOBS, PEERS, Case
from benchmarks.faults.scoring import MATERIALLY, RESCUED, Scores, unprotected


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = list(rows)
    lines = [
        "| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *body)
    ]
    return f"### {title}\n\n" + ("\n".join(lines) if body else "None.") + "\n"


def count(cases: Sequence[Case], test: Callable[[Case], bool]) -> str:
    return f"{sum(map(test, cases))}/{len(cases)}" if cases else "left out"


def select(cases: Iterable[Case], **wanted: str) -> list[Case]:
    return [c for c in cases if all(getattr(c, key) == value for key, value in wanted.items())]


def distinct(cases: Iterable[Case], field: str) -> list[str]:
    return list(dict.fromkeys(getattr(case, field) for case in cases))


def by_fault(cases: list[Case], scores: Scores) -> str:
    arms, jobs = distinct(cases, "arm"), distinct(cases, "job")
    rows = []
    for fault in distinct(cases, "fault"):
        own = select(cases, fault=fault)
        counts = [count(select(own, arm=arm), scores.rescued) for arm in arms]
        met = distinct(own, "job")
        rows.append([fault, *counts, "all" if len(met) == len(jobs) else ", ".join(met)])
    title = f"Runs that keep {RESCUED:.0%} of the clean run's gain"
    return table(title, ["Fault", *arms, "Jobs"], rows)


def totals(cases: list[Case], scores: Scores) -> str:
    rows = []
    for arm in distinct(cases, "arm"):
        own = select(cases, arm=arm)
        rows.append(
            [
                arm,
                f"{count(own, scores.rescued)} ({sum(map(scores.rescued, own)) / len(own):.1%})",
                count([case for case in own if scores.hurts(case)], scores.rescued),
                sum(map(scores.worse, own)),
                f"{median(scores.results[case].cpu_seconds for case in own):.1f}",
            ]
        )
    header = ["Arm", "Rescued", "Where the fault hurt", "Materially worse", "Median CPU seconds"]
    return table("Totals", header, rows)


def listing(title: str, cases: Iterable[Case], scores: Scores) -> str:
    rows = []
    for case in cases:
        result = scores.results[case]
        kept = (f"{scores.kept(one):.1%}" for one in (case, unprotected(case)))
        crash = (result.crash or "").partition(":")[0]
        rows.append(
            [*case[:4], result.fault_step, *kept, len(result.interventions), result.steps, crash]
        )
    header = ["Job", "Fault", "Seed", "Arm", "From step", "Kept", "Unprotected", "Interventions"]
    return table(title, [*header, "Steps", "Crash"], rows)


def matrix(cases: list[Case], scores: Scores, peer_misses: bool) -> list[str]:
    listed = [case for case in cases if peer_misses or case.arm not in PEERS]
    misses = [case for case in listed if not scores.rescued(case)]
    worse = f"Worse than unprotected by over {MATERIALLY:.0%} of the gain"
    return [
        by_fault(cases, scores),
        totals(cases, scores),
        listing("Misses" if peer_misses else "autopilot's misses", misses, scores),
        listing(worse, filter(scores.worse, cases), scores),
    ]


def healthy(cases: list[Case], scores: Scores) -> list[str]:
    results = scores.results
    tests: dict[str, Callable[[Case], bool]] = {
        "Intervened": lambda case: bool(results[case].interventions),
        "Alerted": lambda case: bool(results[case].alerts),
        "Crashed": lambda case: bool(results[case].crash),
        "Same bits as unwrapped": scores.same_bits,
    }
    rows = [
        [arm, job, *(count(select(cases, arm=arm, job=job), test) for test in tests.values())]
        for arm in distinct(cases, "arm")
        for job in distinct(cases, "job")
    ]
    rows += [
        [arm, "**all**", *(count(select(cases, arm=arm), test) for test in tests.values())]
        for arm in distinct(cases, "arm")
    ]
    touched = [
        line
        for case in cases
        if case.arm not in PEERS
        and (results[case].interventions or results[case].alerts or not scores.same_bits(case))
        for line in story(case, scores)
    ]
    return [table("Healthy runs", ["Arm", "Job", *tests], rows), *touched]


def stability(cases: list[Case], scores: Scores) -> list[str]:
    rows = []
    for job in distinct(cases, "job"):
        own = select(cases, job=job)
        kept = [scores.kept(case) for case in own]
        rows.append([job, count(own, scores.rescued), f"{min(kept):.1%}", f"{max(kept):.1%}"])
    header = ["Job", "Count as rescued", "Least gain kept", "Most"]
    return [table("Clean runs with one update dropped", header, rows)]


def story(case: Case, scores: Scores) -> list[str]:
    """One case's validation curve and everything that was decided in it."""
    result = scores.results[case]
    fault = "no fault" if case.fault == "none" else f"{case.fault} from step {result.fault_step}"
    events = sorted(result.interventions + result.alerts, key=lambda event: event.step)
    ending = f"ended at {result.final:.4g} after {result.steps} steps"
    if case.job in JOBS:
        ending = f"kept {scores.kept(case):.1%}: {ending}"
    return [
        f"#### {case.job}, seed {case.seed}, {case.arm}: {fault}\n",
        f"- {ending}, against a target of {scores.target(case):.4g}",
        "- validation: " + " ".join(f"{loss:.3g}" for loss in result.curve),
        *(f"- step {event.step}: {event.summary}. {event.message}" for event in events),
        f"- crashed: {result.crash}\n" if result.crash else "",
    ]
