"""What `wrap` prints: the policies in force, and where the run is logged."""

import contextlib
from pathlib import Path

from autopilot.core.config.model import Config
from autopilot.core.config.policy import trigger_name


def banner_lines(config: Config, run_dir: Path, destinations: list[str], step: int) -> list[str]:
    cures: dict[str, list[str]] = {}
    for policy in config.policies:
        for trigger in policy.when:
            names = cures.setdefault(trigger_name(trigger), [])
            names += [a.name for a in policy.do if a.intervenes and a.name not in names]
    by_cure: dict[str, list[str]] = {}
    for detector, names in cures.items():
        by_cure.setdefault(", ".join(names) or "alert", []).append(detector)
    with contextlib.suppress(ValueError):
        run_dir = run_dir.relative_to(Path.cwd())
    verb = "dry run, changing nothing" if config.dry_run else "watching"
    head = f"{verb}{f' from step {step}' if step else ''}; journal in {run_dir}"
    return [
        head,
        *(f"{', '.join(detectors)} -> {cure}" for cure, detectors in by_cure.items()),
        *([f"clip_norm: {config.clip_norm}"] if config.clip_norm else []),
        *(f"logging to {destination}" for destination in destinations),
    ]
