import math

import pytest
import torch
from torch import nn
from torch.profiler import profile

from autopilot._torch import tensors
from autopilot.diagnostics.gradients import summarize_gradients
from autopilot.diagnostics.tensor_stats import chunk_stats, count_non_finite, measure, read_stats
from autopilot.state.objects import TrainingObjects
from autopilot.state.train_state import TrainState

LIMIT = 4096
LAYOUTS = {
    "flat": lambda: torch.randn(64 * LIMIT),
    "long rows": lambda: torch.randn(2, 32 * LIMIT),
    "transposed": lambda: torch.randn(512, 512).t(),
    "channels last": lambda: torch.randn(4, 64, 32, 32).to(memory_format=torch.channels_last),
    "every other": lambda: torch.randn(512, 1024)[:, ::2],
    "float16": lambda: torch.randn(512, 512).half(),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(tensors, "CHUNK_ELEMENTS", LIMIT)
    torch.manual_seed(0)


def with_peak_bytes(work):
    with profile(profile_memory=True) as recorded:
        result = work()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    return result, int(sizes.cumsum(0).max())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_chunks_cover_each_element_once(layout):
    tensor = LAYOUTS[layout]().zero_()
    for chunk in tensors.chunks(tensor):
        assert chunk.numel() <= LIMIT
        chunk += 1
    assert (tensor == 1).all()


@pytest.mark.parametrize("layout", ["transposed", "float16"])
def test_a_nan_is_found_and_measured_without_a_temporary_of_the_tensors_size(layout):
    model = nn.ParameterDict({"big": LAYOUTS[layout]()})
    objects = TrainingObjects.of(model, torch.optim.SGD(model.parameters()), None, None)
    state = TrainState(objects, pytest.fail)
    data = model["big"].data
    data[:40], data[-1, -1], data[100] = math.nan, 0.0, data[100] + 50
    (damage, stats, count), peak = with_peak_bytes(
        lambda: (state.damage(), measure(data), count_non_finite(data))
    )
    assert peak < 24 * LIMIT < data.numel()
    finite = data[data.isfinite()].double()
    assert damage == "the parameter 'big'"
    assert count == stats.non_finite == 40 * 512 and stats.zeros == int((finite == 0).sum())
    expected = finite.mean(), finite.std(correction=0), finite.min(), finite.max()
    assert (stats.mean, stats.std, stats.low, stats.high) == pytest.approx(
        [*map(float, expected)], rel=1e-4
    )


def test_a_diagnosis_holds_no_second_set_of_gradients():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(24)))
    weights, x = list(model.parameters()), torch.randn(1, 64)
    rows, peak = with_peak_bytes(lambda: summarize_gradients(model(x).sum(), weights, chunk_stats))
    assert peak < sum(p.nbytes for p in weights) / 3
    model(x).sum().backward()
    assert read_stats(rows, 1.0) == {place: measure(p.grad) for place, p in enumerate(weights)}
