"""The commands for policy files: `init` and `validate`."""

from pathlib import Path

from autopilot.cli import support
from autopilot.config.loading import DEFAULTS_FILE, load_config
from autopilot.config.policy import MetricTest, Policy, trigger_name
from autopilot.errors import AutopilotError
from autopilot.redact import printable, redact, redact_within
from autopilot.views import notify

_HEAD = """\
# Use it with autopilot.wrap(model, optimizer, config="{name}"), or `autopilot run --config`.
# `autopilot validate {name}` checks it, and `autopilot schema` describes every key.

tracker: auto          # or mlflow, wandb, none
# clip_norm: 1.0       # or auto; off by default
# defaults: cautious   # repair only NaNs, bad data and lack of memory; or bold
# dry_run: true        # record what would be done, and do none of it
# notify: [https://example.com/hook]  # or set AUTOPILOT_NOTIFY, since it is a secret
# checkpoint: {{every_steps: 1000}}
# detectors:
#   overfitting: {{monitor: val_accuracy, mode: max}}

# Policies for a detector replace its default ones; the other detectors keep theirs.
policies:
  # Early stopping. Without this policy, overfitting only alerts and keeps best.pt.
  - when: overfitting
    if: {{improved: true}}
    do: [restore_best, stop]
  - when: overfitting
    do: alert
    limit: 1
  # - when: {{metric: loss, above: 0.6, after_step: 5000}}
  #   do: stop

# The defaults, to copy from:
#
"""


def init(file: Path, force: bool) -> None:
    if file.exists() and not force:
        raise AutopilotError(f"{file} exists; choose another name, or replace it with --force")
    defaults = [f"# {line}".rstrip() + "\n" for line in DEFAULTS_FILE.read_text().splitlines()]
    file.write_text(_HEAD.format(name=file) + "".join(defaults), "utf-8")
    print(f"wrote {file}")


def validate(file: Path, as_json: bool) -> None:
    config = load_config(file)
    for index, address in enumerate(config.notify):
        try:
            notify.make_sender(address.get_secret_value())
        except notify.AddressError as error:
            raise AutopilotError(f"{file}: notify[{index}]: {error}") from None
    if as_json:
        support.print_json({"valid": True, "config": redact_within(config.dump())})
        return
    print(f"{file} is valid. The policies in force, each detector's in the order they are tried:")
    chains: dict[str, list[Policy]] = {}
    for policy in config.policies:
        for trigger in policy.when:
            chains.setdefault(trigger_name(trigger), []).append(policy)
    for name, policies in chains.items():
        lines = ["", name, *(f"  {_describe(policy)}" for policy in policies)]
        print(*(printable(redact(line)) for line in lines), sep="\n")
    if count := len(config.notify):
        print(f"\nNotifications go to {count} address{'es' * (count > 1)}.")


def _describe(policy: Policy) -> str:
    tests = []
    for guard in policy.if_:
        pairs = [(guard.metric, guard)] if isinstance(guard, MetricTest) else guard.items()
        tests += [test.describe(subject) for subject, test in pairs]
    actions = []
    for action in policy.do:
        given = action.model_dump(exclude_defaults=True).items()
        arguments = [str(value) if key == "factor" else f"{key}={value}" for key, value in given]
        actions.append(" ".join([action.name, *arguments]))
    terms = {
        "limit": policy.limit,
        "cooldown": policy.cooldown,
        "trial": policy.trial and policy.trial.steps,
    }
    extras = ", ".join(f"{name} {value}" for name, value in terms.items() if value)
    guard_words = f"if {' and '.join(tests)}: " if tests else ""
    return guard_words + ", ".join(actions) + (f" ({extras})" if extras else "")
