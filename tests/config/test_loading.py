import json
from pathlib import Path

import jsonschema
import pytest

import autopilot
from autopilot.config.loading import DEFAULTS_FILE, load_config
from autopilot.config.schema import json_schema
from autopilot.config.steering import SteeringCommand
from autopilot.config.yaml_file import YamlFile

TEXT = """\
# Règles
clip_norm: 0.001
policies:
  - when: nan
    do: [rollback, scale_lr: 0.5]
  - when: loss_spike
    do: [alert]
"""


def load(content):
    Path("p.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config("p.yaml")


@pytest.mark.parametrize(
    "saved",
    [
        *(TEXT.encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("  ", "\u00a0 "),
        TEXT.replace("0.001", "1e-3"),
        TEXT.replace("0.5", "'0.5'"),
        TEXT.replace("nan", "NaN"),
        TEXT.replace("nan", ".nan"),
        TEXT.replace("loss_spike", "Loss-Spike"),
        TEXT.replace("[alert]", "alert"),
        TEXT.replace("[rollback, scale_lr: 0.5]", "\n      - rollback:\n      - scale_lr: 0.5"),
        TEXT.replace("0.5]", "{factor: 0.5}]"),
        f"{TEXT}tracker:\ndetectors:\n",
        f"---\n{TEXT}...\n",
    ],
)
def test_files_load_as_people_save_them(saved):
    assert load(saved) == load(TEXT)


def test_yaml_dicts_and_objects_agree_and_resolving_twice_changes_nothing():
    policies = [
        autopilot.Policy(when="nan", do=["rollback", {"scale_lr": 0.5}]),
        {"when": "loss_spike", "do": "alert"},
    ]
    config = load(TEXT)
    assert config == load_config(autopilot.Config(clip_norm=1e-3, policies=policies))
    assert config == load_config({"clip_norm": 1e-3, "policies": policies})
    assert config.dump() == load_config(json.loads(json.dumps(config.dump()))).dump()
    assert load("") == load("# nothing\n") == load_config(None)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("clip_norm", "clipnorm", "line 2: clipnorm: unknown key .* did you mean 'clip_norm'"),
        ("0.001", "-1", "line 2: clip_norm: expected a number above 0"),
        ("0.001", "0,001", "line 2: clip_norm: expected a number above 0"),
        ("when: nan", "when: nann", r"line 4: policies\[0\].when.*did you mean 'nan'"),
        ("when: nan", "on: nan", "line 4: .*unknown key 'on'"),
        ("rollback", "rolback", r"line 5: policies\[0\].do\[0\].*did you mean 'rollback'"),
        ("0.5]", "0]", "line 5: .*scale_lr.factor: input should be greater than 0"),
        ("0.5]", ".nan]", "line 5: .*finite"),
        ("0.5]", "true]", "line 5: .*scale_lr.factor"),
        ("scale_lr: 0.5", "scale_lr", "line 5: .*needs its factor"),
        ("scale_lr: 0.5", "scale_lr:0.5", "line 5: .*space after the colon"),
        ("0.5]", "{factor: 2, min: 2, max: 1}]", r"line 5: .*min \(2\) is above max"),
        ("[alert]", "", "line 7: .*an action is missing"),
        ("# Règles", "```yaml", "line 1: .*Markdown fence"),
        ("[alert]", "[]", "line 7: .*empty"),
        ("    do: [alert]\n", "", r"line 6: policies\[1\].do: this key is required"),
        ("[alert]", "[alert]\n    do: stop", "line 8: the key 'do' is repeated from line 7"),
        ("[alert]", "[alert]\n    if: {lastng: true}", "line 8: .*did you mean 'lasting'"),
        ("[alert]", "[alert]\n    if: loss > 3", "line 8: .*never code"),
        ("[alert]", "[stop]\n    trial: 10", "line 8: .*no trial"),
        ("loss_spike\n    do: [alert]", "hang\n    do: [rollback]", "line 7: .*during a hang"),
        ("loss_spike", "{metric: loss}", "line 6: .*at least one of above"),
        ("[alert]", "[alert]\ndetectors:\n  stall:\n    patiense: 3", "line 10: .*'patience'"),
        ("[alert]", "[alert]\ndetectors: {stal: {}}", "line 8: .*did you mean 'stall'"),
        ("[alert]", "[alert]\ntracker: mlfow", "line 8: tracker: .*did you mean mlflow"),
        ("[alert]", "[alert]\ntracker:\n  mlflow:\n    url: x", "line 10: .*did you mean 'uri'"),
        ("[alert]", "[alert", "line 8: not valid YAML"),
        ("  - when: nan", "\t- when: nan", "line 4: .*tab"),
        ("0.001", "!!python/object/apply:os.getcwd []", "line 2: not valid YAML"),
    ],
)
def test_an_error_names_file_line_key_and_the_near_name(old, new, expected):
    with pytest.raises(autopilot.ConfigError, match=f"p.yaml, {expected}"):
        load(TEXT.replace(old, new))


@pytest.mark.parametrize(
    "text", ["%YAML 1.3\n---\n", "a: !!bool x", "a: !!int ''", r'a: "\U99999999"']
)
def test_whatever_the_parser_raises_is_a_config_error(text):
    with pytest.raises(autopilot.ConfigError, match=r"p\.yaml.*not valid YAML"):
        load(text)


def test_an_action_that_cannot_apply_is_caught():
    with pytest.raises(autopilot.ConfigError, match=r"line 3: .*no GradScaler"):
        Path("p.yaml").write_text("policies:\n- when: nan\n  do: [reset_scaler]\n")
        load_config("p.yaml", lacks=["scaler"])


@pytest.mark.parametrize("action", ["halve_batch", "retry", "leave_out", "replace_workers"])
def test_an_action_for_one_detector_is_refused_to_any_other_and_to_an_operator(action):
    with pytest.raises(autopilot.ConfigError, match=f"{action} answers only"):
        load_config({"policies": [{"when": "nan", "do": action}]})
    with pytest.raises(ValueError, match=f"{action} answers only"):
        SteeringCommand(id="a", actions=[action])


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize("text", [BOMB, "a: &a [*a]", "[\n" * 5000, "#" * 2**20], ids=range(4))
def test_oversized_yaml_is_refused(text):
    with pytest.raises(autopilot.ConfigError, match=r"too large|over 256 KB"):
        load(text)


def test_the_schema_accepts_the_shipped_files_and_rejects_a_typo():
    validator = jsonschema.Draft202012Validator(json_schema())
    for path in [DEFAULTS_FILE, *(Path(__file__).parents[2] / "configs").glob("*.yaml")]:
        validator.validate(YamlFile(path).data)
    assert not validator.is_valid({"policies": [{"when": "nan", "do": ["rolback"]}]})
    assert not validator.is_valid({"detectors": {"stall": {"patiense": 1}}})


@pytest.mark.parametrize(
    "text",
    ["snapshots: true", "checkpoint:", "clip_norm: off", "policies: {when: nan, do: stop}"],
)
def test_the_schema_accepts_the_short_forms_that_load(text):
    load(text)
    jsonschema.validate(YamlFile(Path("p.yaml")).data, json_schema())


def test_a_name_cannot_be_taken_twice():
    class Impostor(autopilot.Detector):
        name = "nan"

    with pytest.raises(autopilot.AutopilotError, match="is taken"):
        autopilot.register(Impostor)


def test_a_preset_is_read_in_any_case_and_an_unknown_one_is_one_error():
    assert load_config({"defaults": "Bold"}).uses("restore_best")
    with pytest.raises(autopilot.ConfigError, match=r"\Aconfig: defaults: .*cautious or bold.*\Z"):
        load_config({"defaults": "brave"})
