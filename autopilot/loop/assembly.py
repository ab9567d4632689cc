"""Builds the components of a session, resumes their state, and writes the start record."""

import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import autopilot
from autopilot import journal
from autopilot.config.model import Config
from autopilot.config.presets import RunKind, narrowed
from autopilot.distributed.layout import RankLayout
from autopilot.distributed.ranks import Ranks
from autopilot.engine.engine import Engine
from autopilot.engine.rules import RULES_REVISION
from autopilot.loop import privacy, searches
from autopilot.loop.checkpoint_files import CheckpointFiles
from autopilot.loop.checkpoint_schedule import CheckpointSchedule
from autopilot.loop.controller import Controller
from autopilot.loop.diagnosis_runner import DiagnosisRunner
from autopilot.loop.ending import Ending
from autopilot.loop.hyperparams import HyperparamOverride
from autopilot.loop.loaded_weights import SETUP_KEY, WeightsAtWrap
from autopilot.loop.meter import StepMeter
from autopilot.loop.options import SessionOptions
from autopilot.loop.rank_sync import RankSync
from autopilot.loop.recorder import Recorder
from autopilot.loop.resume import Resumer
from autopilot.loop.signals import Sigterm
from autopilot.loop.snapshot_tests import PairedTest, SnapshotTester
from autopilot.loop.steering import CommandSources, Steering
from autopilot.loop.update_cycle import UpdateCycle
from autopilot.loop.validations import Validations
from autopilot.loop.watchdog import Heartbeat
from autopilot.loop.weight_changes import WeightChanges
from autopilot.mistakes.base import LoopState
from autopilot.mistakes.runner import CheckRunner
from autopilot.records import Start
from autopilot.state.data_position import DataPosition
from autopilot.state.live_run import LiveRun
from autopilot.state.objects import TrainingObjects
from autopilot.state.weights_files import BestWeights, FinalWeights


@dataclass(frozen=True, slots=True, kw_only=True)
class Components:
    """The parts of one session, each complete when it is built. Users pick out what they need."""

    objects: TrainingObjects
    ranks: Ranks
    layout: RankLayout
    recorder: Recorder
    live: LiveRun
    meter: StepMeter
    diagnoses: DiagnosisRunner
    checks: CheckRunner
    paired: PairedTest
    controller: Controller
    cycle: UpdateCycle
    validations: Validations
    weight_changes: WeightChanges
    steering: Steering
    command_sources: CommandSources
    heartbeat: Heartbeat
    position: DataPosition
    sigterm: Sigterm
    checkpoint_files: CheckpointFiles
    checkpoint_schedule: CheckpointSchedule
    checkpoint_step: int  # of the checkpoint that was resumed, else 0
    best_weights: BestWeights
    final_weights: FinalWeights
    ending: Ending
    resumer: Resumer
    start: Start


def assemble(
    objects: TrainingObjects, config: Config, options: SessionOptions, ranks: Ranks, run_dir: Path
) -> Components:
    """Opens the run in `run_dir`. Nothing is hooked yet, and no thread watches it."""
    kind = _run_kind(objects, ranks)
    config = narrowed(config, kind)
    recorder = Recorder(run_dir, config, ranks.rank)
    if kind == "private":
        recorder.keep_private()
    layout = RankLayout(objects, ranks)
    live = LiveRun(objects, ranks, config, run_dir, recorder.warn)
    files = CheckpointFiles(objects, ranks, layout, live, recorder, config.checkpoint.keep)
    best_weights = BestWeights(layout, ranks, live, config.checkpoint.keep)
    position = DataPosition(objects, recorder.warn)
    resumer = Resumer(config, ranks, live, best_weights, recorder)
    final_weights = FinalWeights(objects, ranks, layout, live, run_dir, files.wait)
    ending = Ending(final_weights, recorder)

    earlier = recorder.read_earlier() if options.resume else None
    at_wrap = WeightsAtWrap(objects, live, resuming=earlier is not None and not options.saved)
    checkpoint = files.load_newest() if options.resume and not options.saved else None
    if checkpoint and earlier:
        writes, path = earlier.setup.get(SETUP_KEY), str(files.newest_name())
        if warning := at_wrap.replacement_warning(writes, f"{path}, of step {checkpoint.step}"):
            recorder.warn(warning)
    saved = checkpoint._asdict() if checkpoint else options.saved
    step = saved["step"] if saved else 0
    total_steps = options.total_steps or getattr(objects.scheduler, "total_steps", None)
    setup = objects.describe() | {"world_size": ranks.size, "total_steps": total_steps}
    setup[SETUP_KEY] = at_wrap.writes
    setup["snapshot"] = bool(live.store.steps) or all(ranks.gather(live.save_first(step)))
    engine = Engine(config, setup)
    if saved:
        resumer.resume(engine, saved)
    start = Start(
        journal.FORMAT,
        autopilot.__version__,
        earlier.run_id if earlier else uuid.uuid4().hex,
        step,
        time.time(),
        config.dump(),
        setup,
        engine.state_dict() if saved else None,
        RULES_REVISION,
    )
    sources = CommandSources(config, recorder, ranks.rank)
    with recorder.guarded("the display"):
        recorder.protection = live.describe_protection()
    # No tracker's run is begun before it is known whether this one is private.
    undecided = (earlier and not saved) or (kind != "private" and privacy.may_become_private())
    open_run = recorder.open_when_needed if undecided else recorder.open
    open_run(start, options.tracker_runs)

    hyperparams, heartbeat, sigterm = HyperparamOverride(objects), Heartbeat(), Sigterm()
    meter = StepMeter(objects, layout, live.train_state, hyperparams, recorder.warn)
    diagnoses = DiagnosisRunner(objects, ranks, config, recorder)
    paired = PairedTest(objects, live.store, recorder.warn)
    tester = SnapshotTester(objects, ranks, layout, live, meter, paired, recorder)
    controller = Controller(
        engine, config, recorder, live, meter, hyperparams, diagnoses, tester, ending, step
    )
    checkpoint_step = checkpoint.step if checkpoint else 0
    schedule = CheckpointSchedule(config.checkpoint, live, sigterm, ranks.size, checkpoint_step)
    sync = RankSync(ranks, controller, recorder, schedule, heartbeat)

    def is_resumable() -> bool:
        asked = options.resume and not options.saved and config.checkpoint.on_sigterm
        return bool(asked or config.checkpoint.every_steps or files.newest_name())

    def share_metrics() -> None:
        ranks.share(controller.watched_metrics, layout.combine_norms)

    steering = Steering(
        sources.mailbox, config, objects, live, controller, recorder, is_resumable, share_metrics
    )
    steering.run_kind = kind
    loop = LoopState(objects, step + 1, options.total_steps, ranks.size)
    checks = CheckRunner(loop, config.guards, recorder.warn)
    changes = WeightChanges(live, recorder.warn)
    validations = Validations(ranks, recorder, live, meter, controller, checks, changes, ending)
    cycle = UpdateCycle(
        objects,
        ranks,
        recorder,
        live,
        meter,
        hyperparams,
        diagnoses,
        controller,
        sync,
        heartbeat,
        steering,
        checks,
        paired,
        changes,
        validations,
    )
    share_metrics()
    if checkpoint:
        position.resume(checkpoint.position)
        meter.validation.add(checkpoint.validation)
    return Components(
        objects=objects,
        ranks=ranks,
        layout=layout,
        recorder=recorder,
        live=live,
        meter=meter,
        diagnoses=diagnoses,
        checks=checks,
        paired=paired,
        controller=controller,
        cycle=cycle,
        validations=validations,
        weight_changes=changes,
        steering=steering,
        command_sources=sources,
        heartbeat=heartbeat,
        position=position,
        sigterm=sigterm,
        checkpoint_files=files,
        checkpoint_schedule=schedule,
        checkpoint_step=checkpoint_step,
        best_weights=best_weights,
        final_weights=final_weights,
        ending=ending,
        resumer=resumer,
        start=start,
    )


def _run_kind(objects: TrainingObjects, ranks: Ranks) -> RunKind | None:
    """The kind that narrows the default policies. Perhaps only one rank can see a search."""
    in_trial = any(ranks.gather(searches.in_trial()))
    return "private" if privacy.is_private(objects) else "search" if in_trial else None
