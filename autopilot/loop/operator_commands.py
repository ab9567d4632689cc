"""Takes operators' commands from the run folder, checks them against the run, and answers them."""

import json
import threading
from collections.abc import Sequence
from typing import Any

from autopilot.config.loading import RunKind, load_config, narrowed, unmet_need
from autopilot.config.model import Config
from autopilot.config.steering import NARROWING, SteeringCommand, policy_keys
from autopilot.engine.registry import DETECTORS
from autopilot.errors import ConfigError
from autopilot.loop import run_kinds
from autopilot.loop.checkpoints import Checkpointer
from autopilot.loop.controller import Controller
from autopilot.loop.recorder import Recorder
from autopilot.records import Decision
from autopilot.steering import Answer, Mailbox, TagWatcher, validate
from autopilot.views import wording

# A detector that sees anything else depends on measurements that are set up at `wrap`.
_ALWAYS_MEASURED = frozenset({"step", "window", "eval", "oom"})
_TAG_SECONDS = 2.0


class CommandSources:
    """Where commands come from: the mailbox, and on request an MLflow tag. Only rank 0 has them.

    They hold nothing of the model, so that they can be closed after a pilot was dropped.
    """

    def __init__(self, config: Config, recorder: Recorder, rank: int) -> None:
        self.mailbox: Mailbox | None = None
        self._tag: TagWatcher | None = None
        if rank == 0:
            with recorder.guarded("steering"):
                self.mailbox = Mailbox(recorder.run_dir)
        if self.mailbox and config.tracker.mlflow and config.tracker.mlflow.steer:
            self._tag = TagWatcher(recorder.mlflow_run, recorder.run_dir, recorder.warn)

    def close(self) -> None:
        if self.mailbox:
            self.mailbox.close()
        if self._tag:
            self._tag.stop(_TAG_SECONDS)


class Steering:
    """The run's end of `autopilot steer`.

    The monitor thread polls the mailbox and sets `waiting`, which is all that a healthy step
    reads. The training thread then puts one command into the facts of its next update, which the
    ranks share, and the engine makes the decision. In a run that can resume, a change is followed
    by a checkpoint, so that a kill does not lose it.
    """

    def __init__(
        self,
        sources: CommandSources,
        config: Config,
        kind: RunKind | None,
        controller: Controller,
        checkpointer: Checkpointer,
    ) -> None:
        self._config, self._controller, self._checkpointer = config, controller, checkpointer
        self._objects = controller.objects
        self._recorder = controller.recorder
        self.sources = sources
        self._mailbox, self.waiting = self.sources.mailbox, False
        self._run_kind = kind  # it narrows the defaults of new policies too
        self._in_force = config  # with the policies that an operator has loaded
        self._taken: SteeringCommand | None = None  # it has yet to be answered
        self._lock = threading.Lock()

    def poll(self) -> None:
        # The folder is listed outside the lock, so that a slow disk holds up no update.
        if (mailbox := self._mailbox) and mailbox.has_requests():
            self.waiting = True

    def offer(self, facts: dict[str, Any]) -> None:
        """Adds the next command to an update's facts, again if the last try made no update."""
        if self.has_turned_private():
            self._run_kind = "private"
            self._recorder.keep_private()
            policies = policy_keys(narrowed(self._in_force, "private"))
            command = SteeringCommand(id=NARROWING, source="autopilot", policies=policies)
            facts["steer"] = command.model_dump(mode="json")
            return
        with self._lock, self._recorder.guarded("steering"):
            self._taken = self._taken or self._take()
            self.waiting = self._taken is not None
            if self._taken:
                facts["steer"] = self._taken.model_dump(mode="json")

    def confirm(self) -> None:
        """Runs on every rank once a command has been carried out. Rank 0 answers it."""
        self._controller.share_watched_metrics()  # new policies may read others
        with self._lock, self._recorder.guarded("steering"):
            decision = self._answer_if_decided()
            changed = decision and (decision.intervention or decision.actions == ["load_policies"])
            if changed and self._controller.stop_reason is None and self._checkpointer.is_resumable:
                self._controller.run.request_checkpoint()

    def close(self) -> None:
        with self._lock:
            self._answer_if_decided()  # a `restart` exits before `confirm`
            if self._taken and self._mailbox:
                self._mailbox.answer(self._taken.id, Answer(False, "it ended first"))
            self._mailbox, self._taken, self.waiting = None, None, False

    def has_turned_private(self) -> bool:
        """`make_private` may follow `wrap`. The engine then gets its new policies as a command."""
        return self._run_kind != "private" and run_kinds.is_private(self._objects)

    def _answer_if_decided(self) -> Decision | None:
        if not (self._taken and self._mailbox and (decision := self._decision_on(self._taken))):
            return None
        self._recorder.flush()
        answer = Answer(True, wording.done(decision), decision.step, decision.id, decision.actions)
        self._mailbox.answer(self._taken.id, answer)
        self._taken = None
        return decision

    def _decision_on(self, command: SteeringCommand) -> Decision | None:
        newest_first = reversed(self._recorder.decisions)
        return next((d for d in newest_first if d.evidence.get("command") == command.id), None)

    def _take(self) -> SteeringCommand | None:
        while self._mailbox and (request := self._mailbox.take()):
            command_id, content = request
            try:
                return self._checked(validate(json.loads(content) | {"id": command_id}))
            except (ConfigError, ValueError, TypeError, RecursionError) as error:
                cause = str(error) if isinstance(error, ConfigError) else "it is damaged"
                self._mailbox.answer(command_id, Answer(False, cause))
        return None

    def _checked(self, command: SteeringCommand) -> SteeringCommand:
        """Raises ConfigError for what this run cannot do. New policies get their defaults."""
        if self._config.dry_run:
            raise ConfigError("it is a dry run, which changes nothing")
        lacks = [*self._objects.lacks(), *([] if self._controller.has_clip else ["clip_norm"])]
        if command.policies is not None:
            return command.model_copy(update={"policies": self._resolve(command.policies, lacks)})
        for action in command.actions:
            if problem := unmet_need(action, lacks):
                raise ConfigError(problem)
            if action.name == "rollback" and not self._controller.engine.snapshot_steps:
                raise ConfigError("there is no snapshot to roll back to")
            if action.name == "restore_best" and "best" not in self._controller.snapshots.store:
                raise ConfigError("the run holds no best weights")
        return command

    def _resolve(self, policies: dict[str, Any], lacks: Sequence[str]) -> dict[str, Any]:
        old = self._config
        new = narrowed(load_config(policies | {"clip_norm": old.clip_norm}, lacks), self._run_kind)
        for name, detector in DETECTORS.items():
            needs_setup = detector.names_a_mistake or not _ALWAYS_MEASURED.issuperset(detector.sees)
            changed = not old.guards(name) or new.settings_for(name) != old.settings_for(name)
            if needs_setup and new.guards(name) and changed:
                raise ConfigError(f"{name} cannot be switched on or tuned after the start")
        if new.needs_snapshots and not old.needs_snapshots:
            raise ConfigError("these policies need snapshots, and the run was started without any")
        if new.monitor != old.monitor:
            raise ConfigError("overfitting's monitor and mode cannot change after the start")
        self._in_force = new
        return policy_keys(new)
