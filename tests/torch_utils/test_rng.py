import random
from types import SimpleNamespace

import numpy as np
import torch

from autopilot.torch_utils import rng


def draw():
    return random.random(), np.random.rand(), float(torch.rand(()))


def test_draws_in_a_preserved_block_leave_no_trace():
    with rng.preserved():
        inside = draw()
    assert draw() == inside


def test_every_devices_generator_is_restored_also_under_other_indices(monkeypatch):
    states = {index: torch.tensor(index) for index in range(4)}
    backend = SimpleNamespace(
        get_rng_state=lambda device: states[device.index],
        set_rng_state=lambda state, device: states.update({device.index: state}),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    saved = rng.capture(map(torch.device, ["cuda:0", "cpu", "cuda:1", "cuda:0"]))
    rng.restore(saved, map(torch.device, ["cuda:2", "cuda:3"]))
    assert [int(state) for state in states.values()] == [0, 1, 0, 1]
    before = rng.accelerator_states(map(torch.device, ["cpu", "cuda:1"]))
    states[1] = torch.tensor(9)
    with rng.rewound(before):
        assert states[1] == 1
    assert states[1] == 9
