"""The `steer` command: sends actions or new policies to a live run, and prints its answer."""

from dataclasses import asdict
from pathlib import Path

from autopilot import journal, steering
from autopilot.cli import support
from autopilot.config.trackers import tracker_in
from autopilot.errors import AutopilotError
from autopilot.views import wording


def steer(
    run: str,
    actions: list[str],
    config: Path | None,
    trial: int | None,
    timeout: float,
    as_json: bool,
) -> None:
    if bool(actions) == (config is not None):
        raise AutopilotError('give either actions, such as "scale_lr: 0.5", or --config FILE')
    if tracker_in(run):
        raise AutopilotError("steer takes the run's folder, since the command travels through it")
    ignored: list[str] = []
    if config is None:
        command = steering.parse_actions(actions, trial)
    else:
        command, ignored = steering.parse_policies(config, trial)
    support.wait_for_journal(run, timeout)
    answer = steering.send(journal.find(run).parent, command, timeout)
    if not answer.applied:
        raise AutopilotError(wording.clean(f"the run refused the command: {answer.message}"))
    if as_json:
        support.print_json(asdict(answer) | {"trial": trial, "ignored_keys": ignored})
        return
    print(wording.clean(f"At step {answer.step:,} autopilot {answer.message}."))
    if trial:
        print(f"If it gets worse within {trial:,} steps, that is undone, weights included.")
    if ignored:
        print(f"It keeps the {', '.join(ignored)} that it started with.")
