import json
import random
from pathlib import Path

import pytest

from autopilot import ConfigError
from autopilot.steering import parse_actions, parse_policies, validate


@pytest.mark.parametrize(
    "words",
    [
        ["rollback", "scale_lr: 0.5"],
        ["rollback", "scale_lr:", "0.5"],
        ["[Rollback, scale-lr: {factor: 5e-1}]"],
        ["{rollback: true, scale_lr: 0.5}"],
    ],
)
def test_actions_are_written_as_in_a_policy(words):
    rollback, cut = parse_actions(words).actions
    assert (rollback.name, cut.name, cut.factor) == ("rollback", "scale_lr", 0.5)


@pytest.mark.parametrize(
    ("words", "trial", "cause"),
    [
        (["scale_rl: 0.5"], None, "did you mean 'scale_lr'"),
        (["scale_lr:0.5"], None, "put a space after the colon"),
        (["scale_lr"], None, "needs its factor"),
        (["scale_lr: -1"], None, "scale_lr.factor: .*greater than 0"),
        (["scale_lr: .nan"], None, "finite"),
        (["scale_lr: {factor: 2"], None, "not valid YAML"),
        (["halve_batch"], None, "answers only oom"),
        (["[]"], None, "either actions or new policies"),
        (["stop"], 10, "cannot be undone"),
        (["checkpoint"], 10, "needs an action that changes training"),
        (["&a [*a]"], None, "alias"),
        (["[" * 900], None, "not valid YAML"),
    ],
)
def test_a_bad_command_names_its_fault(words, trial, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_actions(words, trial)


def test_a_policy_file_sends_its_policies_and_no_secret():
    Path("p.yaml").write_text("notify: https://h/TOKEN\npolicies: [{when: nan, do: stop}]")
    command, ignored = parse_policies(Path("p.yaml"))
    assert ignored == ["notify"] and "TOKEN" not in command.model_dump_json()
    assert [policy["do"] for policy in command.policies["policies"]] == [["stop"]]


PIECES = [
    *("stop", "rollback", "scale_lr", "scale_clip_norm", "alert", "restart", "factor", "give_back"),
    *("max", "0.5", "2", "0", "-1", "1e999", "9" * 400, ".nan", "null", "true", "2020-01-01"),
    *(": ", ": ", ": ", ", ", "{", "}", "[", "]", "'", '"', "\n", "- ", "? ", "&a ", "*a", "<<"),
    *("!!set ", "!!binary ", "!x ", "\\", "\0", "\udcff", "é", "%", "---"),
]
VALID = ["scale_lr: {factor: 0.5, give_back: 2}", "alert: é", "[stop, restart: 2]"]


def test_any_text_gives_a_command_that_survives_the_trip_or_a_named_error():
    choose, accepted = random.Random(0), 0
    for _ in range(1500):
        text = choose.choice(VALID)
        cut = choose.randrange(len(text) + 1)
        noise = "".join(choose.choices(PIECES, k=choose.randint(1, 4)))
        text = choose.choice([noise, text[:cut] + noise + text[cut + choose.randint(0, 4) :]])
        try:
            command = parse_actions([text])
        except ConfigError:
            continue
        accepted += 1
        assert validate(json.loads(command.model_dump_json())) == command
    assert accepted > 30
