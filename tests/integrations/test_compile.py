import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.utils import counters

import autopilot
from tests.integrations import kit
from tests.integrations.kit import QUIET, Job

# Dead units are sampled through hooks, which must stay out of compiled code.
CONFIG = QUIET | {"detectors": {"dead_neurons": {"every_steps": 10}}}


class Counting:
    def __init__(self):
        torch._dynamo.reset()
        counters.clear()
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return aot_eager(graph, inputs)


@pytest.fixture(autouse=True)
def no_compiled_code_is_left():
    yield
    torch._dynamo.reset()
    counters.clear()


def train(job, config=None, hand_over=False):
    backend, net = Counting(), job.build()
    model = torch.compile(net, backend=backend, fullgraph=True)
    optimizer, scheduler = job.optimize(net)
    pilot = config and autopilot.wrap(model, optimizer, scheduler, config=config)
    batches = list(torch.utils.data.DataLoader(job.data, kit.ROWS))
    for step in range(1, job.steps + 1):
        batch = batches[step % len(batches)]
        if hand_over:
            pilot.step(lambda batch: model(**batch)["loss"], batch)
        else:
            optimizer.zero_grad()
            loss = model(**batch)["loss"]
            loss.backward()
            if pilot:
                pilot.observe(loss=loss)
            optimizer.step()
        scheduler.step()
        job.after_step(net, step)
        if pilot and job.validate_every and step % job.validate_every == 0:
            pilot.observe(val_loss=kit.validation_loss(net))
            if pilot.should_stop:
                break
    if pilot:
        pilot.close()
    assert (backend.graphs, dict(counters["graph_break"])) == (1, {})
    return net, pilot


def test_a_healthy_run_has_one_graph_and_the_same_bits():
    plain, _ = train(Job(30))
    net, pilot = train(Job(30), CONFIG)
    assert torch.equal(kit.weights(net), kit.weights(plain))
    assert (pilot.decisions, kit.warnings(pilot)) == ([], "")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_it_keeps_them_with_accumulation_a_clip_and_mixed_precision(precision):
    backend, framework = Counting(), kit.Accelerate()
    job = Job(12, 2, precision, clip=0.3)
    job.prepare = lambda net: net.compile(backend=backend)
    plain, graphs = kit.weights(framework.train(job)), backend.graphs
    Counting()
    assert torch.equal(kit.weights(framework.train(job, framework.Callback(CONFIG))), plain)
    assert backend.graphs == 2 * graphs > 0


@pytest.mark.parametrize("hand_over", [False, True])
def test_a_rollback_compiles_nothing_and_the_cut_holds(hand_over):
    net, pilot = train(Job(60, after_step=kit.ruin_at(40)), CONFIG, hand_over)
    assert kit.decided(pilot) == [(41, "nan", ["rollback", "scale_lr"])]
    assert kit.series(pilot, "lr")[-1] == pytest.approx(0.5 * 0.01 * (1 - 59 / 1000))
    assert kit.validation_loss(net) < 0.2
    assert kit.replays(pilot)


def test_overfitting_stops_with_the_best_weights():
    net, pilot = train(kit.overfitting(), CONFIG | {"defaults": "bold"})
    assert pilot.should_stop
    assert kit.validation_loss(net) == min(kit.series(pilot, "val_loss", "eval"))


def test_under_a_framework_a_rollback_compiles_nothing(framework):
    backend = Counting()
    job = Job(30, after_step=kit.ruin_at(15))
    job.prepare = lambda net: net.compile(backend=backend, fullgraph=True)
    callback = framework.Callback(CONFIG)
    net = framework.train(job, callback)
    assert [d.restored_step for d in callback.pilot.decisions] == [0]
    assert kit.weights(net).isfinite().all()
    assert backend.graphs == 1


def test_a_compiled_optimizer_step_is_guarded_and_compiles_none_of_our_code():
    def run(config):
        files, net = set(), Job(dropout=0.0).build()

        def backend(graph, inputs):
            files.update(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
            return graph

        Counting()
        optimizer = torch.optim.AdamW(net.parameters(), torch.tensor(0.01))
        pilot = config and autopilot.wrap(net, optimizer, config=config)
        update = torch.compile(lambda: optimizer.step(), backend=backend)
        for step, batch in enumerate(torch.utils.data.DataLoader(kit.rows(96, 0), kit.ROWS), 1):
            optimizer.zero_grad()
            net(**batch)["loss"].backward()
            update()
            if pilot:
                kit.ruin_at(6)(net, step)
        assert any("adam.py" in file for file in files)
        assert not any("/autopilot/training/" in file for file in files)
        return pilot, counters["frames"]["total"]

    _, bare_frames = run(None)
    pilot, frames = run(QUIET)
    pilot.close()
    assert frames <= bare_frames + 2
    assert kit.decided(pilot) == [(7, "nan", ["rollback", "scale_lr"])]
    assert kit.series(pilot, "lr")[-1] == pytest.approx(0.005)


def test_the_loss_and_a_clip_outside_the_compiled_model_are_seen_and_the_clip_is_scaled():
    job, losses, norms, moves = Job(lr=1.0, sgd=True), [], [], []
    net = job.build()
    model = torch.compile(net, backend=Counting(), fullgraph=True)
    optimizer, _ = job.optimize(net)
    loosen = {"when": {"metric": "loss", "above": 0}, "do": {"scale_clip_norm": 4}, "limit": 1}
    with autopilot.wrap(model, optimizer, config=QUIET | {"policies": [loosen]}) as pilot:
        for batch in torch.utils.data.DataLoader(job.data[:24], kit.ROWS):
            before = kit.weights(net)
            optimizer.zero_grad()
            loss = model(**batch)["loss"]
            loss.backward()
            losses.append(loss.item())
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
            optimizer.step()
            moves.append((kit.weights(net) - before).norm().item())
    assert kit.series(pilot, "loss") == pytest.approx(losses, rel=1e-5)
    assert kit.series(pilot, "grad_norm") == pytest.approx(norms, rel=1e-5)
    assert (moves[0], moves[-1]) == pytest.approx((0.01, 0.04), rel=0.01)
