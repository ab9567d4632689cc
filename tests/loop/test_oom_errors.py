import pytest
import torch

from autopilot._torch.out_of_memory import is_out_of_memory
from tests import toy


@pytest.mark.parametrize(
    ("message", "recognised"),
    [
        ("HIP error: out of memory", True),
        ("CUDA driver error: out of memory", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("Triton Error [HIP]:  Code: 2, Messsage: out of memory", True),
        ("Triton Error [CUDA]: an illegal memory access was encountered", False),
        ("could not create a primitive", True),
        ("could not create a primitive descriptor for a matmul primitive", False),
        ("out of resource: shared memory, Required: 131072, Hardware limit: 101376", False),
    ],
)
def test_each_backends_words_for_it(message, recognised):
    assert is_out_of_memory(RuntimeError(message)) == recognised


def test_pilot_step_raises_with_the_cause_for_flattened_patches():
    def loss_fn(batch):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model = toy.network()
    batch = {"ids": torch.zeros(4, 9), "mask": torch.zeros(4, 9), "pixel_values": torch.ones(64, 2)}
    pilot = toy.wrap(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(torch.OutOfMemoryError, match="64 entries for 4 rows"), pilot:
        pilot.step(loss_fn, batch)
    assert [d.actions for d in pilot.decisions] == [["alert"]]
