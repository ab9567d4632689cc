"""The libraries whose optimizers are not torch's, and what their users can do instead.

`autopilot run` imports this module before the script has imported torch.
"""

_REASONS = {
    "keras": (
        "Keras's optimizers are not torch's, so an update can be neither judged nor undone; with "
        "KERAS_BACKEND=torch, train the model in a loop with a torch.optim optimizer, or else "
        "check its log with autopilot scan"
    ),
    "fastai": (
        "fastai's own optimizers are not torch's, so an update can be neither judged nor undone; "
        "give the Learner opt_func=partial(OptimWrapper, opt=torch.optim.AdamW)"
    ),
}


def foreign_reason(optimizer: object) -> str | None:
    """Why this optimizer cannot be guarded, if it is from one of those libraries."""
    packages = (kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__)
    return next(filter(None, map(_REASONS.get, packages)), None)
