from pathlib import Path

from autopilot.config.loading import load_config
from autopilot.views.console import banner_lines


def test_the_actions_read_as_choices_and_not_as_a_sequence():
    policies = [
        {"when": "slowdown", "do": "alert"},
        {"when": ["nan", "divergence"], "do": "skip_step", "limit": 1},
        {"when": ["nan", "divergence"], "do": ["rollback", "stop"]},
    ]
    config = load_config({"defaults": False, "policies": policies})
    assert banner_lines(config, Path.cwd() / "run", ["MLflow"], 0) == [
        "watching; journal in run",
        "on nan or divergence: may use rollback, skip_step or stop",
        "only alerts on slowdown",
        "logging to MLflow",
    ]
