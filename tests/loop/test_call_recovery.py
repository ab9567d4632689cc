"""Running out of memory in a loop that autopilot does not drive."""

import copy
import io
import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from torch import nn
from torch.utils.checkpoint import checkpoint

from autopilot._torch import private
from autopilot.engine.overrides import Recomputation
from autopilot.loop.oom.recompute import run_with
from autopilot.loop.oom.recovery import FIRST_RETRY, CallRecovery, is_retry_due
from autopilot.loop.oom.rows import Call
from benchmarks.out_of_memory import jobs
from benchmarks.out_of_memory.allocations import Allocations, activation_bytes
from tests import toy
from tests.integrations.kit import reset_accelerate

CPU = torch.device("cpu")
WHOLE = [Recomputation(blocks=True), Recomputation(stretches=3)]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05)


def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


class RowLimit:
    """A layer fails on more than `rows`, in the forward or in the backward pass."""

    def __init__(self, layer, rows, backward=False):
        self.rows, self.backward, self.seen = rows, backward, []
        layer.register_forward_hook(self.check)

    def check(self, module, args, output):
        self.seen.append(len(output))
        if len(output) > self.rows:
            output.register_hook(fail) if self.backward else fail()


def step(model, optimizer, batch, loss=None):
    optimizer.zero_grad()
    (loss or toy.loss_of(model))(batch).backward()
    optimizer.step()


def remedies(pilot):
    return [d.effects.get("recomputation") for d in pilot.decisions if d.detector == "oom"]


@pytest.mark.parametrize("style", ["own loop", "pilot.step"])
@pytest.mark.parametrize("name", ["batch_norm", "triplet", "padded_language_model"])
def test_a_job_under_a_cap_ends_with_the_uncapped_weights(name, style):
    bare, optimizer = jobs.build(name, 1, CPU)
    with Allocations() as allocations:
        needed = activation_bytes(bare, optimizer, allocations)
    jobs.train(bare, optimizer, 1)
    job, optimizer = jobs.build(name, 1, CPU)
    with toy.wrap(job.model, optimizer) as pilot, Allocations(0.4 * needed + allocations.allocated):
        if style == "own loop":
            jobs.train(job, optimizer, 2)
        else:
            for _ in range(2):
                pilot.step(lambda batch: job.loss(job.model, *batch), job.batch())
    torch.testing.assert_close(job.model.state_dict(), bare.model.state_dict())
    assert remedies(pilot) and pilot.steps == 2 and toy.verified(pilot)


@pytest.mark.parametrize("short_batches", [0, 3])
def test_a_call_that_leaves_no_room_for_the_loss_loses_no_batch(short_batches):
    def run(capacity):
        torch.manual_seed(0)
        model = jobs.encoder(16, 64)
        with toy.wrap(model, optimizer := sgd(model)) as pilot, Allocations(capacity):
            for rows in [8] * short_batches + [1024] * 3:
                step(model, optimizer, jobs.labelled(rows), lambda b: jobs.classify(model, *b))
        return toy.weights(model), pilot

    with Allocations() as forward_pass:
        jobs.encoder(16, 64)(jobs.labelled(1024)[0])
    (found, pilot), (expected, _) = run(1.1 * forward_pass.peak), run(math.inf)
    torch.testing.assert_close(found, expected)
    assert all(remedies(pilot)) and pilot.decisions and toy.verified(pilot)


class Stateful(nn.Module):
    """Reads what it writes, and draws from every kind of generator."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.norm, self.calls = nn.BatchNorm1d(8), 0
        self.generator, self.history = torch.Generator().manual_seed(0), []

    def forward(self, x):
        self.calls += 1
        self.history.append(random.random())
        noise = torch.rand(8, generator=self.generator) + sum(self.history)
        return F.dropout(self.norm(self.layer(x)) * noise * self.calls).tanh()


@pytest.mark.parametrize("remedy", WHOLE)
def test_a_recomputation_has_the_same_bits_and_counts_once(remedy):
    def run(remedy):
        torch.manual_seed(0)
        random.seed(0)
        model, x = nn.Sequential(*(Stateful() for _ in range(4))), torch.randn(16, 8)
        model[1].requires_grad_(False)
        with torch.autocast("cpu"):
            output = run_with(remedy, Call(model, (x,), {}), None)
        model.eval().requires_grad_(True)
        output.float().square().sum().backward()
        state = model.state_dict(), model[0].calls, model[0].history, torch.rand(1), random.random()
        return [p.grad for p in model.parameters()], state

    torch.testing.assert_close(run(remedy), run(Recomputation()), rtol=0, atol=0)


@pytest.mark.parametrize("stretches", [3, 4, 5])
def test_each_stretch_but_the_last_costs_one_repetition(stretches, capsys):
    model = jobs.FlatNetwork(4)
    model.first.register_forward_hook(lambda *_: print("called"))
    call = Call(model, jobs.labelled(64)[:1], {})
    run_with(Recomputation(stretches=stretches), call, None).sum().backward()
    assert capsys.readouterr().out.count("called") == stretches


@pytest.mark.parametrize("remedy", WHOLE)
def test_a_cache_among_the_arguments_is_filled_once(remedy):
    def run(remedy):
        inputs = {"input_ids": tokens, "labels": tokens, "use_cache": True}
        output = run_with(remedy, Call(model, (), inputs), None)
        gradients = torch.autograd.grad(output.loss, [*model.parameters()])
        return gradients, output.past_key_values.get_seq_length()

    model, tokens = llama(), torch.arange(12).view(2, 6)
    torch.testing.assert_close(run(remedy), run(Recomputation()))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def test_a_model_output_with_its_own_loss_is_joined_in_training_and_validation():
    def run(rows):
        model = llama()
        tokens, labels = jobs.text(8, 12)
        inputs = {"input_ids": tokens, "attention_mask": labels >= 0, "labels": labels}
        RowLimit(model.lm_head, rows)
        with toy.wrap(model, optimizer := sgd(model)):
            step(model, optimizer, inputs, lambda batch: model(**batch).loss)
            with torch.inference_mode():
                output = model.eval()(**inputs)
        return model.state_dict(), output.loss, output.logits

    torch.testing.assert_close(run(3), run(8))


def test_a_failed_backward_pass_costs_its_update_and_no_other():
    def run(rows, batches):
        model, scaler = toy.network(), torch.amp.GradScaler("cpu")
        RowLimit(model[0], rows, backward=True)
        with toy.wrap(model, optimizer := sgd(model), scaler=scaler) as pilot:
            for index in batches:
                optimizer.zero_grad()
                scaler.scale(toy.loss_of(model)(toy.batch(index))).backward()
                scaler.unscale_(optimizer)
                assert all(p.grad is not None for p in model.parameters())
                scaler.step(optimizer)
                scaler.update()
        return toy.weights(model), pilot

    (found, pilot), (expected, _) = run(8, range(4)), run(32, range(1, 4))
    torch.testing.assert_close(found, expected)
    assert [d.evidence["phase"] for d in pilot.decisions] == ["backward", "batch"]
    assert toy.verified(pilot)


def test_a_backward_pass_that_never_fits_is_raised():
    model = toy.network()

    def loss(batch):
        value = toy.loss_of(model)(batch)
        value.register_hook(fail)
        return value

    with pytest.raises(torch.OutOfMemoryError), toy.wrap(model, optimizer := sgd(model)):
        for index in range(10):
            step(model, optimizer, toy.batch(index), loss)
    assert toy.same(toy.weights(toy.network()), model.state_dict())


@pytest.mark.parametrize("config", [{}, {"dry_run": True}, {"defaults": False}])
def test_without_a_remedy_the_original_error_is_raised(config):
    model, error = toy.network(batch_norm=bool(not config)), torch.OutOfMemoryError("no room")

    def refuse(module, args):
        if len(args[0]) > 8:
            raise error

    model[-1].register_forward_pre_hook(refuse)
    with pytest.raises(torch.OutOfMemoryError) as raised, toy.wrap(model, sgd(model), **config):
        model(toy.batch(0)[0])
    assert raised.value is error and "accumulat" not in str(error).lower()


def test_another_models_backward_pass_keeps_its_error():
    model, other = toy.network(), toy.network()
    RowLimit(other[0], 8, backward=True)
    with toy.wrap(model, sgd(model)), pytest.raises(torch.OutOfMemoryError):
        model(toy.batch(0)[0])
        toy.loss_of(other)(toy.batch(0)).backward()


def test_a_table_that_is_as_long_as_the_batch_by_chance_is_not_split():
    class Scored(nn.Linear):
        def forward(self, x, table):
            if len(x) > 8 and not private.saves_through_hooks():
                fail()
            return super().forward(x) * table.sum()

    model, table = Scored(4, 4), torch.rand(12)
    with toy.wrap(model, sgd(model)):
        for rows in (16, 12):
            x = torch.randn(rows, 4)
            expected = F.linear(x, model.weight, model.bias) * table.sum()
            torch.testing.assert_close(output := model(x, table), expected)
            output.sum().backward()
            model.zero_grad()


def test_accelerate_with_accumulation_and_autocast():
    def run(rows):
        reset_accelerate()
        accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
        model = toy.network()
        RowLimit(model[0], rows)
        model, optimizer = accelerator.prepare(model, sgd(model))
        with toy.wrap(model, optimizer) as pilot:
            for index in range(4):
                with accelerator.accumulate(model):
                    accelerator.backward(toy.loss_of(model)(toy.batch(index)))
                    optimizer.step()
                    optimizer.zero_grad()
        reset_accelerate()
        return toy.weights(model), pilot.steps

    torch.testing.assert_close(run(8), run(32), atol=1e-3, rtol=0)


def test_cheaper_remedies_are_tried_ever_more_rarely_but_never_given_up():
    due = [updates for updates in range(4000) if is_retry_due(updates)]
    assert due == [20, 40, 80, 160, 320, 640, 1280, 2560, 3840]


def test_a_call_that_has_written_to_its_input_is_not_made_again():
    model = toy.network()
    model.register_forward_pre_hook(lambda module, args: args[0].div_(2))
    RowLimit(model[0], 8)
    with toy.wrap(model, sgd(model)), pytest.raises(torch.OutOfMemoryError):
        model(toy.batch(0)[0])


def test_a_hook_that_keeps_features_gets_all_rows():
    model, features = toy.network(), {}
    model[0].register_forward_hook(lambda module, args, output: features.update(first=output))
    handle = model[-1].register_forward_pre_hook(lambda *_: handle.remove() or fail())
    with toy.wrap(model, sgd(model)):
        model(toy.batch(0)[0])
    assert len(features["first"]) == 32


def test_a_model_with_reentrant_checkpoints_of_its_own_is_served():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[1], self[0](x), use_reentrant=True))

    def run(rows):
        model = Checkpointed(*toy.network())
        RowLimit(model[0], rows)
        with toy.wrap(model, optimizer := sgd(model)):
            step(model, optimizer, toy.batch(0))
        return toy.weights(model)

    torch.testing.assert_close(run(8), run(32))


def test_a_rare_large_batch_leaves_the_others_alone():
    model = toy.network()
    limit = RowLimit(model[0], 32)
    with toy.wrap(model, optimizer := sgd(model)) as pilot:
        for rows in (32, 32, 100, 32):
            step(model, optimizer, toy.batch(0, rows))
        limit.seen.clear()
        step(model, optimizer, toy.batch(0))
    assert limit.seen == [32] and len(remedies(pilot)) == 1


def test_a_shortage_that_has_passed_stops_costing_time():
    model = toy.network()
    limit = RowLimit(model[0], 16)
    with toy.wrap(model, optimizer := sgd(model)):
        for index in range(FIRST_RETRY + 2):
            limit.seen.clear()
            step(model, optimizer, toy.batch(index))
            limit.rows = math.inf
    assert limit.seen == [32]


def test_the_remedy_survives_a_resume():
    model = toy.network()
    limit, optimizer = RowLimit(model[0], 8), sgd(model)
    with toy.wrap(model, optimizer) as pilot:
        step(model, optimizer, toy.batch(0))
    limit.seen.clear()
    with toy.wrap(model, optimizer) as resumed:
        resumed.load_state_dict(pilot.state_dict())
        step(model, optimizer, toy.batch(1))
    assert max(limit.seen) == 8 and resumed.steps == 2


def test_a_restart_that_runs_short_before_its_run_opens_does_not_decide_again():
    model = toy.network()
    RowLimit(model[0], 8)
    with toy.wrap(model, optimizer := sgd(model)) as pilot:
        step(model, optimizer, toy.batch(0))
    early = CallRecovery(model.parameters, lambda: True)
    toy.loss_of(model)(toy.batch(1)).backward()
    early.close()
    with toy.wrap(model, optimizer) as resumed:
        resumed.load_state_dict(pilot.state_dict())
        resumed.updates.memory.continue_from(early)
        known = len(resumed.decisions)
        optimizer.step()
    assert early.is_short and len(resumed.decisions) == known


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("updates", [0, 1])
def test_the_model_is_copied_scripted_and_exported_as_before(updates):
    model, (x, _) = toy.network(batch_norm=True), toy.batch(0)
    with toy.wrap(model, optimizer := sgd(model), defaults="cautious"):
        for index in range(updates):
            step(model, optimizer, toy.batch(index))
        model.eval()
        pickled = pickle.dumps(model)
        assert b"autopilot" not in pickled
        others = [pickle.loads(pickled), copy.deepcopy(model)]
        if hasattr(torch.jit, "script"):  # newer releases have dropped TorchScript
            torch.jit.save(scripted := torch.jit.script(model), io.BytesIO())
            others += [scripted, torch.jit.trace(model, x)]
        others += [torch.fx.symbolic_trace(model), torch.export.export(model, (x,)).module()]
        assert all(torch.equal(other(x), model(x)) for other in others)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_keeps_its_graph_and_is_served(in_place):
    torch.compiler.reset()
    model, graphs = jobs.FlatNetwork(4), []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: fail() if pilot.steps >= 2 else graph(*args)

    if in_place:
        model.compile(backend=backend)
    compiled = model if in_place else torch.compile(model, backend=backend, fullgraph=True)
    with toy.wrap(compiled, optimizer := sgd(model)) as pilot:
        for _ in range(3):
            step(model, optimizer, jobs.labelled(8), lambda batch: jobs.classify(compiled, *batch))
    torch.compiler.reset()
    assert len(graphs) == 1 and len(remedies(pilot)) == 1
    assert model.norms[0].num_batches_tracked == 3
