"""The migrations of the engine's stored state, each from one format to the next.

Format 1 stored attribute names and no version. The functions here are frozen: they describe what is
on users' disks, so they import nothing from the package and follow no rename.
"""

from typing import Any

_FORMAT_1_DETECTORS = frozenset(
    (
        *("nan", "gradient_explosion", "divergence", "loss_spike", "scale_collapse", "stall"),
        *("gradient_vanishing", "dead_neurons", "oscillation", "overfitting", "slow_convergence"),
        *("hang", "no_updates", "oom", "memory_growth", "slowdown"),
    )
)
# Each table maps a key of format 2 to the key that format 1 had for it.
_OVERRIDES = {
    "lr_scale": "lr_scale",
    "cancelled_lr_jump": "undone_jump",
    "clip_base": "clip_base",
    "clip_scale": "clip_scale",
    "auto_clip_count": "norms_seen",
    "auto_clip_log_mean": "log_norm",
    "auto_clip_log_deviation": "log_norm_deviation",
    "micro_batch": "micro_batch",
    "dropout_scale": "dropout_scale",
    "dropout_floor": "dropout_floor",
    "weight_decay_scale": "weight_decay_scale",
}
_PROGRESS = {
    "decisions": "decisions",
    "healthy_steps": "healthy",
    "healthy_steps_at_last_fault": "last_fault",
    "rollbacks_in_a_row": "rollbacks",
    "last_rollback_step": "rollback_step",
    "healthy_steps_at_last_rollback": "rollback_healthy",
    "best_step": "best_step",
    "best_value": "best_value",
    "stop_reason": "stop_reason",
    "gave_up": "gave_up",
    "muted_detectors": "muted",
    "latest_metrics": "latest",
}
_LR_HISTORY = {
    "rate": "rate",
    "step": "step",
    "values": "values",
    "peak": "peak",
    "peak_step": "peak_step",
    "rising_steps": "rise",
    "trough": "trough",
    "jump": "jump",
    "last_jump": "last_jump",
    "jump_step": "jump_step",
    "rate_before_jump": "rate_before",
    "restart_until": "restart_until",
}
_BASELINE = {
    "start": "start",
    "opening": "opening",
    "opening_spread": "opening_spread",
    "best": "best",
    "best_step": "best_step",
    "learned": "learned",
    "signed": "signed",
    "proven_rate": "proven_rate",
    "losses_seen": "count",
    "steps_kept": "kept",
}


def from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Raises KeyError, TypeError or ValueError where `old` is not a whole state of format 1."""
    parts, controls = old["panel"], old["controls"]
    temporary = [{"factor": f, "steps": n, "elapsed": done} for f, n, done in controls["loans"]]
    return {
        "format": 2,
        "rules": 1,
        "overrides": _renamed(controls, _OVERRIDES)
        | {"temporary_lr_scales": temporary, "configured_clip_norm": old["clip_norm"]}
        | {"lr_cap": None},
        "progress": _renamed(old["standing"], _PROGRESS)
        | {"mistakes": [], "damaging_mistake": False},
        "lr_history": _renamed(parts["schedule"], _LR_HISTORY),
        "policy_usage": {
            key.removeprefix("ladder:").rpartition(":")[0]: usage
            for key, usage in parts.items()
            if key.startswith("ladder:")
        },
        "detectors": _detectors(parts),
        "snapshots": [
            {"step": step, "trusted_at": trusted_at, "detectors": _detectors(then)}
            | _renamed(then["trend"], {"updates": "kept", "loss": "best"})
            for step, trusted_at, then in old["ledger"]
        ],
        "snapshot_before_shift": None,
        "cache": {},
    }


def _detectors(parts: dict[str, Any]) -> dict[str, Any]:
    custom = {
        name: attributes
        for key, attributes in parts.items()
        if (name := key.removeprefix("detector:")) != key and name not in _FORMAT_1_DETECTORS
    }
    return {"baseline": _renamed(parts["trend"], _BASELINE), "custom": custom, "cache": {}}


def _renamed(old: dict[str, Any], table: dict[str, str]) -> dict[str, Any]:
    return {new_key: old[old_key] for new_key, old_key in table.items()}


def from_format_2(old: dict[str, Any]) -> dict[str, Any]:
    """Format 3 has the parameter groups' overrides by key, and a field for an operator's stop."""
    overrides, progress = dict(old["overrides"]), old["progress"]
    scales = {key: overrides.pop(f"{key}_scale") for key in ("lr", "weight_decay")}
    groups = {key: {"value": None, "scale": scale} for key, scale in scales.items() if scale != 1}
    by_operator = (progress["stop_reason"] or "").startswith("operator at step ")
    return old | {
        "format": 3,
        "overrides": overrides
        | {"groups": groups, "row_size": 0, "recomputation": None, "call_size": [0, 0]},
        "progress": progress | {"stopped_by_operator": by_operator},
        "operator_policies": _without_dead_overdriven(old.get("operator_policies")),
        "cache": None,
    }


def _without_dead_overdriven(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    """`dead_neurons` lost its evidence `overdriven`, so a policy that tests it would not load."""
    if stored is None:
        return None
    policies = []
    for policy in stored["loaded"]["policies"]:
        if any("overdriven" in guard for guard in policy["if"]):
            policy = policy | {"when": [name for name in policy["when"] if name != "dead_neurons"]}
        if policy["when"]:
            policies.append(policy)
    return stored | {"loaded": stored["loaded"] | {"policies": policies}}
