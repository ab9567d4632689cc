"""What "rescued" and "materially worse" mean."""

import math
from dataclasses import dataclass

from benchmarks.faults.catalog import Case
from benchmarks.faults.loop import Result

RESCUED = 0.95  # of the clean run's gain
MATERIALLY = 0.05  # of the same gain


def unprotected(case: Case) -> Case:
    """The same loop without protection: it clips if the arm's loop has a clip of its own."""
    clips = case.arm in ("autopilot-wrap", "clipped")
    return case._replace(arm="clipped" if clips else "unprotected")


def clean(case: Case) -> Case:
    """The run that sets the target. Overfitting has no twin without the fault: it is its own."""
    return unprotected(case if case.fault == "overfitting" else case._replace(fault="none"))


@dataclass
class Scores:
    """Judges each run against the unprotected and the clean run of its job and seed."""

    results: dict[Case, Result]

    def can_judge(self, case: Case) -> bool:
        return all(run in self.results for run in (case, clean(case), unprotected(case)))

    def target(self, case: Case) -> float:
        reference = self.results[clean(case)]
        return min(reference.curve) if case.fault == "overfitting" else reference.final

    def kept(self, case: Case) -> float:
        """The share of the clean run's gain in validation loss. No gain, or a crash, is 0."""
        before, after = self.results[case].curve[0], self.results[case].final
        share = (before - after) / (before - self.target(case))
        return max(share, 0.0) if math.isfinite(share) else 0.0

    def rescued(self, case: Case) -> bool:
        return self.kept(case) >= RESCUED

    def same_bits(self, case: Case) -> bool:
        result = self.results[case]
        return not result.crash and result.weights == self.results[clean(case)].weights

    def hurts(self, case: Case) -> bool:
        """Whether there was anything to rescue."""
        return not self.rescued(unprotected(case))

    def worse(self, case: Case) -> bool:
        """An unprotected run gets no credit for ending better than the clean one."""
        return self.kept(case) < min(self.kept(unprotected(case)), 1.0) - MATERIALLY
