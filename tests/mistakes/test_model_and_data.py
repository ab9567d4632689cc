"""The probes of the model and the data: what they name, in each way of running, and their cost."""

import dataclasses
import functools
import inspect
import itertools
import os
import queue
import random
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter

import autopilot
from autopilot import journal
from autopilot._torch import state_loads
from autopilot.mistakes import probes
from autopilot.mistakes.families.data_misuse import PreparedDifferently
from autopilot.views import wording
from benchmarks.mistakes import model_and_data, tasks
from benchmarks.mistakes.runner import CASES
from tests import toy


class Scrambling(nn.Module):
    def forward(self, x):
        return x.view(-1, len(x)).T


def scrambled():
    return nn.Sequential(Scrambling(), toy.network())


def train(model, steps=8, loss=None, batch=toy.batch, rate=1e-2, watched=True):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    pilot = toy.wrap(model, optimizer) if watched else None
    for step in range(steps):
        optimizer.zero_grad()
        (loss or toy.loss_of(model))(batch(step)).backward()
        optimizer.step()
    if pilot:
        pilot.close()
        assert toy.warnings(pilot) == []
    return pilot


def text(step):
    return tasks.TEXT[step % 40 * 12 :][:12]


def next_token_loss(model):
    return lambda rows: tasks.token_loss(model(rows[:, :-1]), rows[:, 1:])


def kinds(pilot):
    return [decision.evidence["kind"] for decision in pilot.decisions]


def test_a_leak_is_placed_and_a_later_stall_gives_no_other_advice():
    pilot = train(scrambled(), 260, batch=lambda step: (toy.batch(step)[0], toy.batch(~step)[1]))
    leak, *later = pilot.decisions
    line = inspect.getsourcelines(Scrambling)[1] + 2
    assert (leak.step, leak.evidence["how"], leak.evidence["names"]) == (4, "reshape", ["0"])
    assert leak.evidence["where"].endswith(f"test_model_and_data.py:{line}")
    assert later and toy.verified(pilot)
    for decision in later:
        assert decision.evidence["known_mistakes"] == "input_leak"
        assert len(wording.advice(decision)) == 1


def test_the_first_layer_that_sees_the_future_is_named():
    layers = nn.Sequential(tasks.Attending(), tasks.Recurrent(causal=False), tasks.Attending())
    model = tasks.LanguageModel(layers)
    [decision] = train(model, loss=next_token_loss(model), batch=text).decisions
    assert decision.evidence["names"] == ["layer.1.rnn"]


def test_a_leak_that_half_precision_hides_at_first_is_found_later():
    torch.manual_seed(0)
    model = tasks.LanguageModel(tasks.OwnAttention())
    model.layer.weights = lambda scores: scores.softmax(-1)
    nn.init.zeros_(model.layer.out.weight)
    loss = torch.autocast("cpu")(next_token_loss(model))
    [decision] = train(model, 70, loss, text).decisions
    assert (decision.evidence["kind"], decision.step) == ("sees_future", 65)


COLLECTED, GENERATOR = [], torch.Generator()


class Restless(tasks.LanguageModel):
    """Each pass changes a counter, a buffer, a list outside it and two generators."""

    def __init__(self):
        super().__init__(tasks.Attending())
        self.calls = 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, tokens):
        self.calls += 1
        COLLECTED.append(self.calls)
        self.total += torch.rand(()) + torch.rand((), generator=GENERATOR)
        return super().forward(tokens) * (1 + self.total / 100 + len(COLLECTED) / 100)


def test_a_healthy_run_keeps_its_bits_and_costs_a_few_small_passes(monkeypatch):
    rows, run = [], probes.Probe.run
    monkeypatch.setattr(
        probes.Probe, "run", lambda p, *a, **k: rows.append(p.rows) or run(p, *a, **k)
    )

    def trained(watched):
        COLLECTED.clear()
        GENERATOR.manual_seed(0)
        torch.manual_seed(0)
        model = Restless()
        pilot = train(model, 70, next_token_loss(model), text, watched=watched)
        assert model.calls == 70 and not (pilot and pilot.decisions)
        return toy.weights(model) | {"next draw": torch.rand(1)}

    assert toy.same(trained(False), trained(True))
    assert len(rows) == 6 and max(rows) <= 5


STEP = 0


def count_globally(model):
    global STEP
    STEP += 1
    return STEP


def counter_in_a_cell():
    calls = 0

    def count(model):
        nonlocal calls
        calls += 1
        return calls

    return count


def count_in_the_class(model):
    Scaled.calls += 1
    return Scaled.calls


def count_in_an_array(model):
    model.state += 1
    return float(model.state[0])


def count_in_a_namespace(model):
    model.state.step += 1
    return model.state.step


def count_in_a_default(model, calls=[]):  # noqa: B006
    calls.append(None)
    return len(calls) - model.state


def count_in_a_scheduler(model):
    model.state.step()
    return model.state.last_epoch


def append_and_count(calls):
    calls.append(None)
    return len(calls)


@dataclasses.dataclass(slots=True)
class Slotted:
    step: int = 0


def a_scheduler():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)]), 1)
    scheduler.optimizer.step()
    return scheduler


class Scaled(nn.Linear):
    calls = 0

    def __init__(self, factor, state=None):
        super().__init__(8, 3)
        self.factor, self.state = factor, state

    def forward(self, x):
        return super().forward(x) * (1 + self.factor(self) / 10)


STATEFUL = {
    "RandomState": lambda: Scaled(lambda m: m.state.rand(), np.random.RandomState(0)),
    "Random": lambda: Scaled(lambda m: m.state.random(), random.Random(0)),
    "array": lambda: Scaled(count_in_an_array, np.zeros(1)),
    "namespace": lambda: Scaled(count_in_a_namespace, SimpleNamespace(step=0)),
    "tuple": lambda: Scaled(lambda m: append_and_count(m.state[0]["a"][0]), ({"a": ([],)},)),
    "library's object": lambda: Scaled(count_in_a_scheduler, a_scheduler()),
    "partial": lambda: Scaled(lambda m: m.state(), functools.partial(append_and_count, [])),
    "bound method": lambda: Scaled(lambda m: m.state(), itertools.count().__next__),
    "computed name": lambda: Scaled(lambda m: next(getattr(m, "STATE".lower())), itertools.count()),
    "default": lambda: Scaled(count_in_a_default, len(count_in_a_default.__defaults__[0])),
    "slots": lambda: Scaled(count_in_a_namespace, Slotted()),
    "queue": lambda: Scaled(lambda m: m.state.put(0) or m.state.qsize(), queue.Queue()),
    "unregistered layer": lambda: Scaled(
        lambda m: m.state[0](torch.eye(2)).sum() + m.state[0].running_mean.sum(),
        [nn.BatchNorm1d(2, affine=False)],
    ),
    "iterator": lambda: Scaled(lambda m: next(m.state), itertools.count()),
    "global": lambda: Scaled(lambda m: count_globally(m)),
    "cell": lambda: Scaled(counter_in_a_cell()),
    "class": lambda: Scaled(count_in_the_class),
    "random": lambda: Scaled(lambda m: random.random()),
    "numpy": lambda: Scaled(lambda m: np.random.rand()),
}


@pytest.fixture
def idle_thread():
    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait())  # in a module that imports the generators
    thread.start()
    yield
    done.set()
    thread.join()


def keeps_its_bits(make_model):
    def trained(watched):
        global STEP
        STEP = Scaled.calls = 0
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        train(model := make_model(), watched=watched)
        return toy.weights(model)

    return toy.same(trained(False), trained(True))


@pytest.mark.parametrize("state", STATEFUL)
def test_a_probe_leaves_no_trace_in_what_forward_changes(state):
    assert keeps_its_bits(STATEFUL[state])


@pytest.mark.parametrize("state", ["random", "numpy", "Random", "RandomState"])
def test_a_probe_draws_nothing_that_another_thread_may_draw(state, idle_thread):
    assert keeps_its_bits(STATEFUL[state])


def test_what_forward_can_put_back_or_never_names_does_not_stop_a_probe():
    model = nn.Sequential(Scrambling(), Scaled(count_in_a_scheduler, a_scheduler()))
    model.batches, model.lock = iter([]), threading.Lock()
    assert kinds(train(model)) == ["rows_mixed"]


def test_a_model_that_draws_nothing_is_probed_beside_a_thread(idle_thread):
    assert kinds(train(scrambled())) == ["rows_mixed"]


def test_a_probe_that_runs_out_of_memory_does_not_try_the_whole_batch(monkeypatch):
    rows, run = [], probes.Probe.run
    monkeypatch.setattr(probes.Probe, "run", lambda p: rows.append(p.rows) or run(p))

    class Greedy(nn.Linear):
        def forward(self, x):
            if not self.training:
                raise torch.OutOfMemoryError
            return super().forward(x)

    train(Greedy(8, 3))
    assert rows == [5]


def test_the_probes_of_one_check_share_their_time(monkeypatch):
    clock = itertools.count(step=probes.MAX_SECONDS + 1)
    monkeypatch.setattr(probes, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    model, x = toy.network(), toy.batch(0)[0]
    call = SimpleNamespace(module=model, inputs=((x,), {}), autocast={})
    kept = probes.KeptCall(call, [], "", probes.TimeSpent())
    probes.Probe(kept, len(x), 5).run()
    with pytest.raises(probes.CannotProbe):
        probes.Probe(kept, len(x), 5).run()


def test_a_model_with_large_buffers_is_not_probed(monkeypatch):
    monkeypatch.setattr(probes, "MAX_BYTES", 100_000)
    model = scrambled()
    assert kinds(train(model)) == ["rows_mixed"]
    model.register_buffer("queue", torch.zeros(100_000))
    assert train(model).decisions == []


@pytest.mark.parametrize("mix", [lambda z: F.normalize(z, dim=0), lambda z: z * z.softmax(0)])
def test_batch_statistics_and_a_softmax_over_a_set_are_no_leak(mix):
    model = nn.Sequential(nn.Linear(8, 12), nn.Identity(), nn.Linear(12, 3))
    model[1].forward = mix
    assert train(model).decisions == []


def test_a_softmax_over_the_batch_of_a_loader_that_nobody_holds():
    rows = torch.utils.data.TensorDataset(*toy.batch(0, rows=8 * 29))
    batches = iter(torch.utils.data.DataLoader(rows, 29, shuffle=True))
    model = nn.Sequential(nn.Linear(8, 12), nn.Softmax(0), nn.Linear(12, 3))
    assert kinds(train(model, batch=lambda _: next(batches))) == ["rows_mixed"]


@pytest.mark.parametrize("validation", [[1.08, 0.044, 1.0], [-0.1, 0.06, -0.2], [1.9, 0.6, 1.0]])
def test_the_end_of_a_scaled_series_is_not_prepared_differently(validation):
    assert PreparedDifferently([0.43, 0.29, 0.0], validation).judge() is None


def test_validation_inputs_do_not_take_the_place_of_a_stalls_advice():
    torch.manual_seed(0)
    model = toy.network()

    def batch(step):
        if step == 2:
            with torch.no_grad():
                model(255 * toy.batch(0)[0])
        return toy.batch(step)[0], torch.randint(3, (32,))

    first, *later = train(model, 460, batch=batch).decisions
    assert first.evidence["kind"] == "prepared_differently"
    assert later and all(len(wording.advice(decision)) > 1 for decision in later)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_OUTPUT_BYTES", "MAX_SECONDS"])
def test_a_probe_over_its_limit_is_silent(limit, monkeypatch):
    monkeypatch.setattr(probes, limit, -1)
    assert train(scrambled()).decisions == []


def test_a_model_whose_hook_collects_its_activations_is_not_run_again():
    model, collected = scrambled(), []
    model[1].register_forward_hook(lambda *seen: collected.append(seen))
    assert train(model).decisions == [] and len(collected) == 8


def test_a_probe_that_raises_is_silent():
    class OnlyTrains(Scrambling):
        def forward(self, x):
            return super().forward(x) if self.training else 1 / 0

    assert train(nn.Sequential(OnlyTrains(), toy.network())).decisions == []


def test_a_model_that_is_written_for_one_size_of_batch_is_probed_whole():
    model = scrambled()
    model[0].forward = lambda x: x.view(8, 32).T
    assert kinds(train(model)) == ["rows_mixed"]


def test_a_compiled_model_that_returns_its_loss_is_probed_and_not_compiled_again():
    class WithLoss(tasks.LanguageModel):
        def forward(self, tokens, targets):
            return tasks.token_loss(super().forward(tokens), targets)

    torch._dynamo.reset()
    counter = CompileCounter()
    model = torch.compile(WithLoss(tasks.OwnAttention()), backend=counter, fullgraph=True)
    pilot = train(model, loss=lambda rows: model(rows[:, :-2], rows[:, 2:]), batch=text)
    assert kinds(pilot) == ["wrong_shift"] and counter.frame_count == 1


def test_rows_mix_in_a_compiled_model():
    torch._dynamo.reset()
    counter = CompileCounter()
    pilot = train(torch.compile(scrambled(), backend=counter, fullgraph=True))
    assert kinds(pilot) == ["rows_mixed"] and counter.frame_count == 1


def test_a_classifier_whose_units_have_died_has_collapsed():
    model = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 3))

    def batch(step):
        if step == 5:
            nn.init.constant_(model[0].bias, -50.0)
        return toy.batch(step)

    [found] = [d for d in train(model, 60, None, batch).decisions if d.detector == "collapse"]
    assert "test_model_and_data.py" in found.evidence["where"]


def test_sorted_batches_without_a_loader():
    x, y = tasks.IMAGES, tasks.LABELS
    parts = y.argsort(stable=True).split(16)
    pilot = train(tasks.Mlp(), 36, batch=lambda step: (x[parts[step]], y[parts[step]]))
    assert kinds(pilot)[0] == "sorted_by_class"


def prefixed():
    return {f"module.{name}": torch.randn(p.shape) for name, p in toy.network().named_parameters()}


def test_a_load_before_wrap_is_heard_though_its_state_dict_is_gone():
    model = toy.network()
    model.load_state_dict(prefixed(), strict=False)
    [decision] = train(model).decisions
    assert decision.evidence["heard"] and "test_model_and_data.py" in decision.evidence["where"]


def test_a_load_before_the_import_is_inferred_from_the_state_dict(monkeypatch):
    model, saved = toy.network(), prefixed()
    model.load_state_dict(saved, strict=False)
    monkeypatch.setattr(state_loads, "loads", [])
    monkeypatch.setattr(state_loads, "hears_all", False)
    [decision] = train(model).decisions
    assert (decision.evidence["kind"], decision.evidence["heard"]) == ("no_key_matched", False)


def test_autopilot_run_hears_a_load_whose_state_dict_is_gone():
    Path("train.py").write_text(
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(0))\n"
        "model.load_state_dict(torch.nn.Linear(4, 3).state_dict(), strict=False)\n"
        "optimizer = torch.optim.Adam(model.parameters())\n"
        "loader = torch.utils.data.DataLoader(torch.randn(48, 4), 8, shuffle=True)\n"
        "for x in loader:\n"
        "    optimizer.zero_grad()\n"
        "    model(x).square().mean().backward()\n"
        "    optimizer.step()\n"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(autopilot.__file__).parents[1])}
    command = [sys.executable, "-m", "autopilot", "run", "--run-dir", "run", "train.py"]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    load, leak = (r for r in journal.read("run") if isinstance(r, autopilot.Decision))
    assert (load.detector, load.evidence["where"]) == ("weights_not_loaded", "train.py:3")
    assert leak.detector == "input_leak"


def preflight(name):
    script = CASES[name]()
    before, batch = toy.weights(script.model), next(iter(script.loader))
    report = autopilot.preflight(
        script.model, script.optimizer, script.loss, batch, scheduler=script.scheduler
    )
    assert toy.same(before, toy.weights(script.model))
    return [check.name for check in report.failures]


@pytest.mark.parametrize(
    "name",
    [
        *("ViewForPermute", "NotCausal", "LabelsNotShifted", "SortedAndNotShuffled"),
        *("KeysWithPrefix", "OptimizerNotResumed", "PositivesOnly"),
    ],
)
def test_preflight_finds_the_mistake(name):
    assert preflight(name)[0] == getattr(model_and_data, name).detector


@pytest.mark.parametrize("name", ["SoundText", "SoundEmbeddings", "RareClass", "LoadedWithNewHead"])
def test_preflight_passes_what_resembles_one(name):
    assert preflight(name) == []


@pytest.mark.parametrize("given", [True, False])
def test_preflight_warns_of_one_class_only_if_the_labels_are_the_batchs(given):
    model, (x, y) = toy.network(), toy.batch(0)
    optimizer, zeros = torch.optim.Adam(model.parameters()), torch.zeros_like(y)

    def loss(batch):
        return F.cross_entropy(model(batch[0]), zeros)

    report = autopilot.preflight(model, optimizer, loss, (x, zeros if given else y))
    assert ("data_misuse" in [check.name for check in report.warnings]) == given


def test_preflight_finds_a_log_softmax_over_the_batch_in_the_loss():
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters())

    def loss(batch):
        return F.nll_loss(model(batch[0]).softmax(0).add(1e-9).log(), batch[1])

    assert autopilot.preflight(model, optimizer, loss, toy.batch(0)).failures[0].name == "loss"
