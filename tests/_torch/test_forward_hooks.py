import torch

from autopilot._torch.forward_hooks import ForwardHooks, muted


def test_hooks_stay_muted_until_the_outermost_context_ends():
    model, heard = torch.nn.Identity(), []
    ForwardHooks().after(model, heard.append)
    with muted():
        with muted():
            model("inner")
        model("outer")
    model("after")
    assert heard == ["after"]
