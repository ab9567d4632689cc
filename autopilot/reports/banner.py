"""The lines that `wrap` prints: the policies, what snapshots cost, and where the run is logged."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from autopilot.core.config.model import Config
from autopilot.core.config.policy import trigger_name
from autopilot.reports import wording


def banner_lines(
    config: Config,
    run_dir: Path,
    destinations: list[str],
    step: int,
    protection: Sequence[str] = (),
) -> list[str]:
    with contextlib.suppress(ValueError, OSError):
        run_dir = run_dir.relative_to(Path.cwd())
    verb = "dry run, changing nothing" if config.dry_run else "watching"
    head = f"{verb}{f' from step {step}' if step else ''}; journal in {run_dir}"
    return [
        head,
        *_policy_lines(config),
        *([f"clip_norm: {config.clip_norm}"] if config.clip_norm else []),
        *protection,
        *(f"logging to {destination}" for destination in destinations),
    ]


def _policy_lines(config: Config) -> list[str]:
    """A line for each set of detectors that can lead to the same actions, the alerts last."""
    actions_of: dict[str, list[str]] = {}
    for policy in config.policies:
        for trigger in policy.when:
            names = actions_of.setdefault(trigger_name(trigger), [])
            names += [a.name for a in policy.do if a.intervenes and a.name not in names]
    detectors_of: dict[tuple[str, ...], list[str]] = {}
    for detector, names in actions_of.items():
        detectors_of.setdefault(tuple(sorted(names)), []).append(detector)
    alerting = detectors_of.pop((), [])
    lines = [
        f"on {wording.listed(detectors, 'or')}: may use {wording.listed(list(actions), 'or')}"
        for actions, detectors in detectors_of.items()
    ]
    return lines + ([f"only alerts on {wording.listed(alerting)}"] if alerting else [])
