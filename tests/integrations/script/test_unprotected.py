"""An optimizer that cannot be guarded takes over a model under `autopilot run`."""

import torch

from autopilot.views.overview import read_overview
from tests.integrations.script.launch import RUN, python

SCRIPT = """
import gc, torch

for factor in (1.0, torch.nan):
    model = torch.nn.Linear(1, 1)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.randn(8, 1)).square().mean()
        loss.backward()
        return loss

    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        optimizer.step(closure)
    optimizer = torch.optim.LBFGS(model.parameters(), 1e-9, max_iter=1)
    gc.collect()
    for _ in range(250):
        optimizer.step(closure)
    model.weight.data *= factor
"""


def test_the_verdict_covers_the_unprotected_part_and_the_weights_before_it_are_kept(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert python(*RUN, "train.py", cwd=tmp_path).returncode == 0
    folders = list(tmp_path.glob("autopilot-runs/*"))
    assert {(run.level, run.cause) for run in map(read_overview, folders)} == {
        ("warn", "partly unprotected"),
        ("bad", "weights not finite"),
    }
    assert all(torch.load(run / "last-protected.pt")["weight"].isfinite() for run in folders)
