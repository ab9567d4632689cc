"""Real runs that notify a server on loopback."""

import logging
import sys
import threading
from pathlib import Path

import pytest
import torch

import autopilot
from autopilot.cli import configs
from autopilot.config.loading import load_config
from autopilot.records import Decision, End
from autopilot.views.notify import AddressError, Message, Notifier, apprise_for, make_sender
from autopilot.views.report import RunReport
from tests import toy
from tests.integrations.script.launch import forked_python
from tests.survival import launch


def train(steps, before=None, run_dir="night-7", **config):
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with autopilot.wrap(model, optimizer, config=toy.QUIET | config, run_dir=run_dir) as pilot:
        toy.train(pilot, model, optimizer, steps, before=before)
    return pilot


def notifier(address, warnings):
    link = "http://127.0.0.1/run"
    return Notifier([address], Path("run"), RunReport(), lambda: link, warnings.append)


def test_an_intervention_is_told_and_the_remedy_stays(hook):
    pilot = train(30, toy.bad_batches(20, 21), notify=[hook.url])
    assert toy.acts(pilot) == [(20, "nan", ["skip_step"]), (21, "nan", ["skip_step"])]
    [message] = hook.received
    assert (message["event"], message["run"], message["step"]) == ("intervention", "night-7", 20)
    assert "not finite" in message["cause"] and message["action"] == "skipped the update"
    assert message["link"] == str(pilot.run_dir)
    assert all(message[key] in message["text"] for key in ("run", "cause", "action", "link"))


def test_a_mistake_in_the_loop_is_named(hook):
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with toy.wrap(model, optimizer, notify=[hook.url]):
        for step in range(60):  # with no zero_grad
            toy.loss_of(model)(toy.batch(step)).backward()
            optimizer.step()
    [message] = [message for message in hook.received if message["event"] == "mistake"]
    assert message["detector"] == "stale_gradients" and "zero_grad" in message["text"]


def test_a_healthy_run_sends_nothing_and_leaves_no_thread(hook):
    train(10, notify=hook.url)
    assert hook.attempts == 0
    assert "autopilot-notify" not in [thread.name for thread in threading.enumerate()]


def test_a_give_up_reaches_apprise_through_the_variable(hook, monkeypatch):
    monkeypatch.setenv("AUTOPILOT_NOTIFY", f"{hook.url.replace('http', 'json')}, nowhere://x")
    policies = [{"when": "nan", "do": "skip_step", "limit": 1}]
    with pytest.raises(autopilot.TrainingStopped):
        train(30, toy.bad_batches(5, 6), policies=policies)
    assert [message["type"] for message in hook.received] == ["warning", "failure"]
    assert "night-7 gave up at step 6" in hook.received[1]["title"]
    assert "address 2 of AUTOPILOT_NOTIFY will get no" in launch.warnings("night-7")


HANG_THEN_CRASH = """
import sys, time, torch, autopilot
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
config = {"tracker": "none", "notify": sys.argv[1:], "detectors": {"hang": {"seconds": 0.3}}}
pilot = autopilot.wrap(model, optimizer, config=config)
for _ in range(5):
    pilot.step(lambda x: model(x).square().mean(), torch.ones(4, 2))
while not any(decision.step == 6 for decision in pilot.decisions):
    time.sleep(0.05)
raise OSError("the disk is full")
"""


def test_a_hang_and_an_uncaught_error_are_told_by_a_real_process(hook):
    done = forked_python(HANG_THEN_CRASH, hook.url, hook.url.replace("http", "json"))
    assert done.returncode == 1 and hook.secret not in done.stderr + done.stdout
    plain = [message for message in hook.received if "event" in message]
    through_apprise = [message for message in hook.received if "event" not in message]
    assert [(m["event"], m["step"]) for m in plain[-2:]] == [("hang", 6), ("crashed", 5)]
    assert plain[-1]["cause"] == "OSError: the disk is full"
    assert "OSError: the disk is full" in through_apprise[-1]["message"]


@pytest.mark.parametrize("scheme", ["http", "json"])
def test_the_address_is_stored_and_shown_nowhere(hook, caplog, capfd, scheme):
    caplog.set_level(logging.DEBUG)
    hook.statuses = [200, 404, 404, 404]
    Path("secret.yaml").write_text(f"tracker: none\nnotify: [{hook.url.replace('http', scheme)}]")
    for as_json in (False, True):
        configs.validate(Path("secret.yaml"), as_json)
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with autopilot.wrap(
        model, optimizer, config="secret.yaml", run_dir="run", resume=True
    ) as pilot:
        toy.train(pilot, model, optimizer, 30, before=toy.bad_batches(5, 25))
    config = load_config("secret.yaml")
    shown = "".join(capfd.readouterr()) + caplog.text + repr(config) + config.model_dump_json()
    stored = [file for file in Path("run").rglob("*") if file.is_file()]
    assert len(hook.received) == 1 and "notify[0] was not delivered" in shown
    assert {"decisions.jsonl", "report.html"} <= {file.name for file in stored}
    for secret in (hook.secret, f":{hook.server_port}"):
        assert secret not in shown
    assert not any(hook.secret.encode() in file.read_bytes() for file in stored)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("hooks.example/TOKEN", r"line 1: notify\[0\]: expected a URL"),
        ("[{url: 'https://h/TOKEN'}]", r"notify\[0\]: expected a URL"),
        ("[https://h/TOKEN", "not valid YAML"),
        ("['https:///TOKEN']", r"notify\[0\]: it is not a valid http"),
        ("[unheard-of://TOKEN]", "Apprise does not accept it"),
    ],
)
def test_a_bad_address_is_refused_without_being_quoted(value, cause):
    Path("p.yaml").write_text(f"notify: {value}")
    with pytest.raises(autopilot.AutopilotError, match=cause) as caught:
        configs.validate(Path("p.yaml"), False)
    assert "TOKEN" not in str(caught.value)


PASTED = {
    "Discord": "https://discord.com/api/webhooks/1234567890/made-up_token",
    "Google Chat": "https://chat.googleapis.com/v1/spaces/AAAA/messages?key=made&token=up",
    "Power Automate": "https://prod-1.westus.logic.azure.com:443/workflows/0a1b/triggers/manual"
    "/paths/invoke?api-version=2016-06-01&sig=madeup",
    "Slack": "https://hooks.slack.com/services/T000/B000/madeup",
}


@pytest.mark.parametrize(("service", "address"), PASTED.items())
def test_a_pasted_webhook_goes_through_apprise_or_is_refused_at_the_start(
    service, address, monkeypatch
):
    """The addresses are only parsed."""
    (plugin,) = apprise_for(address)
    assert str(plugin.service_name).startswith(service) and len(make_sender(address).args[0]) == 1
    monkeypatch.setitem(sys.modules, "apprise", None)
    if service == "Slack":  # it takes our own JSON too
        text = Message("crashed", "run", 1, "<!channel> & co").as_json(address)["text"]
        assert make_sender(address) and "&lt;!channel&gt; &amp; co" in text
    else:
        with pytest.raises(AddressError, match=r"\[notify\]"):
            make_sender(address)


def test_an_errors_text_calls_nobody(hook):
    make_sender(hook.url.replace("http", "json"))(Message("crashed", "run", 1, "@everyone.png"))
    assert "everyone.png" in hook.received[0]["message"]
    assert "@everyone" not in hook.received[0]["message"]


def test_without_apprise_the_run_is_told_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert "torch-autopilot[notify]" in toy.warnings(train(2, notify=["json://127.0.0.1"]))[0]


@pytest.mark.parametrize(
    ("statuses", "attempts", "warning"),
    [([503, 429], 3, None), ([404], 1, "HTTP status 404"), ([302], 1, "HTTP status 302")],
)
def test_only_a_passing_failure_is_retried(hook, statuses, attempts, warning):
    hook.statuses, warnings = list(statuses), []
    sending = notifier(hook.url, warnings)
    sending.add(End(1, 0.0, "failed", "boom"))
    sending.close(60)
    assert hook.attempts == attempts and len(hook.received) == (warning is None)
    assert warnings == [f"a notification to notify[0] was not delivered ({warning})"] * bool(
        warning
    )


def test_a_server_that_never_answers_holds_up_neither_training_nor_close(hook, capfd):
    hook.statuses = [None]
    pilot = train(40, toy.bad_batches(5), notify=[hook.url], close_seconds=0.2)
    assert pilot.steps == 40 and "still on its way at close" in capfd.readouterr().err


def test_a_storm_is_rate_limited_and_the_end_still_gets_through(hook):
    sending = notifier(hook.url, [])
    for number in range(1, 51):
        sending.add(Decision(number, 100 * number, "nan", ["skip_step"], "bad batch"))
    sending.add(End(5000, 0.0, "failed", "boom"))
    sending.close(60)
    assert [event for event, _ in hook.events()] == ["intervention"] * 5 + ["crashed"]
    assert hook.received[-1]["omitted"] == 45
    assert hook.received[-1]["link"] == "http://127.0.0.1/run"


def test_events_reach_pythons_logging_and_a_broken_handler_harms_nothing(caplog):
    caplog.set_level(logging.INFO, "autopilot")
    train(10, toy.bad_batches(5))
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert warning.getMessage().startswith("night-7, step 5: nan: ")
    assert warning.autopilot_record.actions == ["skip_step"]
    assert caplog.records[-1].getMessage() == "night-7, step 10: finished"

    broken = logging.Handler()  # its `emit` raises
    logging.getLogger("autopilot").addHandler(broken)
    try:
        assert train(10, toy.bad_batches(5), "other").steps == 10
    finally:
        logging.getLogger("autopilot").removeHandler(broken)


def test_a_root_handler_on_stderr_does_not_repeat_the_console(capsys, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    handler, root = logging.StreamHandler(), logging.getLogger()
    handler.setFormatter(logging.Formatter("logged by %(name)s"))
    monkeypatch.setattr(root, "handlers", [*root.handlers, handler])
    train(10, toy.bad_batches(5))
    logging.getLogger("script").info("its own")
    said = capsys.readouterr().err
    assert "logged by script" in said and "logged by autopilot" not in said
    assert any(record.name == "autopilot" for record in caplog.records)
