import threading

import torch

from autopilot.loop import hangs
from tests import toy


def test_a_rank_that_waits_for_its_device_in_our_read_is_not_the_one_to_blame(monkeypatch):
    """The watchdog blames a rank that is neither in "backward" nor in a "collective"."""

    def read(tensor):
        places.add(hangs.place(hangs.frames_of(threading.get_ident())))
        return item(tensor)

    places, item = set(), torch.Tensor.item
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 2)
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "item", read)
            optimizer.step()
    assert places == {"backward"}
