"""`autopilot run` under torchrun."""

import socket
from pathlib import Path

import torch

from tests.integrations.script.launch import RUN, journals, python


def test_two_ranks_are_rescued_together_and_a_lone_optimizer_hangs_nothing():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, *address]
    Path("policies.yaml").write_text("report: false\n")
    script = Path(__file__).with_name("ranks_script.py")
    done = python(*torchrun, *RUN, "--config", "policies.yaml", "--run-dir", "mine", script)
    assert done.returncode == 0, done.stderr

    (run,) = journals(".")
    first, second = torch.load("rank-0.pt"), torch.load("rank-1.pt")
    assert run.folder == Path("mine") and not Path("mine/report.html").exists()
    assert run.start.setup["world_size"] == 2 and run.end.status == "finished"
    assert [d.actions[0] for d in run.decisions] == ["rollback"] and first["loss"] < 0.05
    assert run.validations == [(120, {"val_loss": first["loss"]})]
    for name, best in torch.load("mine/best.pt").items():
        assert torch.equal(best, first["weights"][name]) and torch.equal(
            best, second["weights"][name]
        )
    assert done.stderr.count("SGD runs unprotected: Linear is under neither DDP nor FSDP") == 1
    assert "nothing was protected" not in done.stderr
