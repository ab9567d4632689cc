"""Tells a run's engine that memory has run out, and reads its answer."""

from typing import Any, NamedTuple, cast

from autopilot.loop.controller import Controller, Update
from autopilot.loop.oom.recovery import CallRecovery, may_halve
from autopilot.records import Facts


class OomReport(NamedTuple):
    """Some rank ran out of memory, so there is no update. The engine has answered."""

    facts: dict[str, Any]
    update: Update  # SKIP where a policy has dropped the batch
    halved: bool  # a policy has made the batch take less memory


class RunRecovery(CallRecovery):
    """The recovery from a lack of memory in an open run, whose policies decide on each remedy."""

    def __init__(self, controller: Controller) -> None:
        self._controller, objects = controller, controller.objects
        self._fatal_step: int | None = None
        alone = controller.ranks.size == 1  # else a remedy is reported with the next update
        super().__init__(
            lambda: objects.named_parameters().values(),
            lambda: objects.deepspeed is None and may_halve(controller.engine.config),
            (lambda facts: self.report(facts).halved) if alone else None,
        )
        self.follow_compiled(objects.outer)
        self.resume(controller.engine.overrides)

    @property
    def has_reported_failure(self) -> bool:
        """Whether the engine has been told of a fatal lack of memory since the last update."""
        return self._fatal_step == self._controller.steps

    def report(self, facts: dict[str, Any]) -> OomReport:
        """Tells this rank's engine alone that memory has run out."""
        ranks = self._controller.ranks
        return self._ask_engine(facts | ({"rank": ranks.rank} if ranks.size > 1 else {}))

    def settle(self, facts: dict[str, Any]) -> OomReport | None:
        """Decides on a lack of memory that came with an update. None if the update is whole."""
        oom = facts.pop("oom")
        if "recomputation" not in oom:
            return self._ask_engine(oom | facts)
        self._ask_engine(oom | ({"rank": facts.pop("rank")} if "rank" in facts else {}))
        return None

    def _ask_engine(self, facts: dict[str, Any]) -> OomReport:
        controller = self._controller
        decisions = controller.recorder.decisions
        known = len(decisions)
        update = controller.report("oom", cast(Facts, facts))
        acted = any("halve_batch" in one.actions for one in decisions[known:])
        halved = acted and not ("obstacle" in facts or controller.dry_run or controller.stop_reason)
        if not halved:
            self._fatal_step = controller.steps
        return OomReport(facts, update, halved)
