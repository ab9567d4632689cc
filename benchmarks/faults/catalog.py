"""Every job, fault and arm by name, and the sets of cases that the command runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from benchmarks.faults import odd_data, odd_objectives, odd_reinforcement, odd_weights, odd_writes
from benchmarks.faults.arising import ARISING_FAULTS
from benchmarks.faults.faults import CONTROLS, MATRIX_FAULTS, Fault
from benchmarks.faults.jobs import MATRIX_JOBS, WIDER_JOBS
from benchmarks.faults.odd import OddJob
from benchmarks.faults.peers import Arc, Arm, Clipped, SkipAndClip
from benchmarks.faults.piloted import Piloted, PilotedLoop, WrapAlone
from benchmarks.faults.quiet import QUIET_FAULTS
from benchmarks.faults.quiet_jobs import QUIET_JOBS
from benchmarks.faults.wider import WIDER_FAULTS

JOBS = MATRIX_JOBS | WIDER_JOBS | QUIET_JOBS
FAULTS = MATRIX_FAULTS | WIDER_FAULTS | QUIET_FAULTS | ARISING_FAULTS | CONTROLS
ODD_JOBS = (
    odd_data.JOBS
    | odd_objectives.JOBS
    | odd_reinforcement.JOBS
    | odd_weights.JOBS
    | odd_writes.JOBS
)
PEERS: dict[str, type[Arm]] = {
    "unprotected": Arm,
    "clipped": Clipped,
    "skip+clip": SkipAndClip,
    "arc": Arc,
}
ARMS = {**PEERS, "autopilot": Piloted, "autopilot-loop": PilotedLoop, "autopilot-wrap": WrapAlone}
STYLES = {"step": "autopilot", "loop": "autopilot-loop", "wrap": "autopilot-wrap"}


class Case(NamedTuple):
    """One run."""

    job: str
    fault: str
    seed: int
    arm: str
    held_out: bool = False


def odd_jobs(held_out: bool) -> Mapping[str, OddJob]:
    if not held_out:
        return ODD_JOBS
    from benchmarks.faults import held_out_odd

    return held_out_odd.JOBS


def faults(held_out: bool) -> Mapping[str, type[Fault]]:
    if not held_out:
        return FAULTS
    from benchmarks.faults import held_out_quiet

    return held_out_quiet.FAULTS | CONTROLS


def has_meaning(case: Case) -> bool:
    if case.job in odd_jobs(case.held_out):
        return case.fault == "none"
    fault = faults(case.held_out)[case.fault]
    return fault.applies_to(JOBS[case.job]) and (not fault.jobs or case.job in fault.jobs)


@dataclass(frozen=True)
class CaseSet:
    """Jobs, faults, arms and seeds, to be run in every combination that has a meaning."""

    jobs: Sequence[str]
    faults: Sequence[str] = ("none",)
    arms: Sequence[str] = tuple(STYLES.values())
    seeds: int = 1
    held_out: bool = False

    @property
    def faulty(self) -> bool:
        return not set(self.faults) <= set(CONTROLS)

    def cases(self, seeds: Iterable[int]) -> list[Case]:
        combinations = product(self.arms, self.faults, self.jobs, seeds)
        cases = (
            Case(job, fault, seed, arm, self.held_out) for arm, fault, job, seed in combinations
        )
        return list(filter(has_meaning, cases))


SETS = {
    "matrix": CaseSet(
        [*MATRIX_JOBS], [*MATRIX_FAULTS], ["unprotected", "skip+clip", "arc", "autopilot"], seeds=3
    ),
    "wider": CaseSet([*MATRIX_JOBS, *WIDER_JOBS], [*WIDER_FAULTS], ["unprotected", "autopilot"]),
    "quiet": CaseSet([*JOBS], [*QUIET_FAULTS]),
    "arising": CaseSet([*JOBS], [*ARISING_FAULTS], ["unprotected", "autopilot"], seeds=3),
    "odd": CaseSet([*ODD_JOBS]),
    "healthy": CaseSet([*MATRIX_JOBS], arms=["arc", "autopilot"], seeds=10),
    "wider-healthy": CaseSet([*WIDER_JOBS], arms=["autopilot"], seeds=20),
    "quiet-healthy": CaseSet([*QUIET_JOBS]),
    "stability": CaseSet([*MATRIX_JOBS], ["dropped_update"], ["unprotected"], seeds=10),
}


def held_out_sets() -> dict[str, CaseSet]:
    """The kinds of run and fault that are kept out of view while rules are written."""
    quiet = [name for name in faults(held_out=True) if name not in CONTROLS]
    return {
        "quiet": CaseSet([*JOBS], quiet, held_out=True),
        "odd": CaseSet([*odd_jobs(held_out=True)], held_out=True),
    }
