"""Optimizers that cannot be guarded are named once, and show in the verdict."""

import pytest
import torch

import autopilot
from autopilot.views.overview import read_overview
from tests import toy
from tests.integrations.script.launch import RUN, forked_python, python
from tests.survival.launch import verified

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
    assert forked_python(SCRIPT, protected=True).returncode == 0
    folders = list(tmp_path.glob("autopilot-runs/*"))
    assert {(run.level, run.cause) for run in map(read_overview, folders)} == {
        ("warn", "partly unprotected"),
        ("bad", "weights not finite"),
    }
    assert all(torch.load(run / "last-protected.pt")["weight"].isfinite() for run in folders)


# The public names of the two libraries that autopilot touches, since neither is installed.
STAND_INS = {
    "keras/__init__.py": "from keras import optimizers",
    "keras/optimizers.py": "class Optimizer:\n    def apply(self, grads, variables=None): pass",
    "fastai/__init__.py": "",
    "fastai/optimizer.py": "class Optimizer:\n    def step(self): pass",
}
FOREIGN = """
import sys, torch, keras, fastai.optimizer

model, theirs = torch.nn.Linear(1, 1), fastai.optimizer.Optimizer()
theirs.param_lists = [list(model.parameters())]
if sys.argv[1:]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model(torch.ones(1)).backward()
    optimizer.step()
for _ in range(150):
    model(torch.ones(1)).backward()
    theirs.step()
    keras.optimizers.Optimizer().apply([])
"""


@pytest.mark.parametrize("after_torch", [False, True])
def test_keras_and_fastai_are_named_once_and_show_in_the_verdict(tmp_path, after_torch):
    for name, text in (STAND_INS | {"train.py": FOREIGN}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    if after_torch:
        done = forked_python(FOREIGN, "torch first", protected=True)
    else:  # its run is written at exit, by a process that has loaded little of autopilot
        done = python(*RUN, "train.py")
    said = [line.split()[1] for line in done.stderr.splitlines() if "runs unprotected" in line]
    assert done.returncode == 0 and said == ["fastai", "Keras"]
    (folder,) = tmp_path.glob("autopilot-runs/*")
    run = read_overview(folder)
    assert (run.level, run.cause) == ("warn", "partly " * after_torch + "unprotected")
    assert "fastai" in run.reason.lower() and ("Keras" in run.reason) != after_torch
    assert verified(folder) == []


def test_wrap_names_their_optimizers_and_sees_through_fastais_wrapper():
    model = toy.network()
    for package, advice in {"keras.src": "KERAS_BACKEND", "fastai.optimizer": "opt_func"}.items():
        theirs = type("Adam", (), {"__module__": package})()
        with pytest.raises(autopilot.AutopilotError, match=advice):
            toy.wrap(model, theirs)
    theirs.opt = torch.optim.SGD(model.parameters(), 0.1)  # as in an OptimWrapper
    with toy.wrap(model, theirs) as pilot:
        toy.train(pilot, model, theirs.opt, 2)
    assert pilot.steps == 2
