"""The detector of a job that has died, whose policies say whether it is started again."""

from autopilot.engine.detectors.base import Detector
from autopilot.engine.registry import register
from autopilot.records import Finding, Observation

_ADVICE = {"killed": "SIGKILL usually means a lack of host memory, or a pre-empted machine."}


@register
class JobDied(Detector):
    """Reports that an attempt under `autopilot run --restarts` or torchrun has died.

    The job is started again if the policy has `restart`, which by default it has unless `repeated`:
    an earlier attempt ended the same way at the same step. `kind` is `killed` (by SIGKILL),
    `crashed` (by another signal), `error`, `hang` or `exit`, and `restarts` counts the earlier
    ones. The next attempt journals the decision. See [restarts](resume.md#restarts).
    """

    name = "job_died"
    sees = ("died",)
    evidence = ("kind", "repeated", "restarts")
    rewinds = False

    def check(self, seen: Observation) -> Finding | None:
        evidence = dict(seen.facts)
        evidence["kind"] = evidence.pop("death")
        message, advice = str(evidence.pop("error")), _ADVICE.get(seen.facts["death"], "")
        return self.found(seen, message, advice, **evidence)
