import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch

from autopilot._torch import rng


def draw():
    return random.random(), np.random.rand(), float(torch.rand(()))


def test_draws_in_a_preserved_block_leave_no_trace():
    with rng.preserved():
        inside = draw()
    assert draw() == inside


def test_a_rewind_keeps_none_of_its_callers_tensors():
    def caller():
        batch = torch.ones(4)
        rng.rewind(torch.get_rng_state(), {})
        return weakref.ref(batch)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()


def draws_around_a_block(in_block):
    """What another thread draws during a preserved block, and what is drawn after it."""
    began, drew, over = threading.Event(), threading.Event(), threading.Event()

    def prefetch():
        began.wait()
        drawn = draw()
        drew.set()
        over.wait()
        return drawn

    with ThreadPoolExecutor(1) as threads:
        theirs = threads.submit(prefetch)
        while not rng.shared_with_threads():
            pass
        with rng.preserved():
            in_block()
            began.set()
            drew.wait()
        over.set()
    return theirs.result(), draw()


def test_another_threads_draws_are_not_repeated():
    theirs, after = draws_around_a_block(lambda: torch.ones(2).sum())
    assert all(one != other for one, other in zip(theirs, after, strict=True))


def test_dropout_in_the_block_leaves_no_trace_beside_a_thread_that_draws_nothing():
    over = threading.Event()
    (idle := threading.Thread(target=lambda: over.wait())).start()
    before = torch.get_rng_state()
    while not rng.shared_with_threads():
        pass
    with rng.preserved():
        torch.nn.functional.dropout(torch.ones(8))
    over.set()
    idle.join()
    assert torch.equal(torch.get_rng_state(), before)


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
