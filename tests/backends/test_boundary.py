"""Only a backend knows where gradients and optimizer state are kept."""

import ast
from pathlib import Path

import pytest

import autopilot

PACKAGE = Path(autopilot.__file__).parent

# Besides `backends/`, each with the reason that it does not go through a run's backend.
EXEMPT = {
    "_torch/wrappers.py": "finds and joins the torch optimizers that a backend is then built on",
    "distributed/ddp.py": "drives DDP's own reducer",
    "loop/oom/recovery.py": "asks only whether gradients take memory, also before there is a run",
    "loop/oom/rehearsal.py": "runs its own backward pass, on stand-ins for the parameters",
    "_torch/tensors.py": "sets the loop's gradients aside for such passes",
    "diagnostics/gradients.py": "runs its own backward pass",
    "diagnostics/preflight/training.py": "trains by itself, before there is a run",
    "diagnostics/preflight/optimizer.py": "checks a bare optimizer, before there is a run",
    "diagnostics/inspection.py": "public functions of a bare model or optimizer",
    "diagnostics/causes/non_finite.py": "also explains a preflight's bare optimizer",
}


def has_such_a_string(call):
    return any(isinstance(a, ast.Constant) and a.value in ("grad", "state") for a in call.args)


def direct_uses(source):
    """The lines that name a `.grad` or an optimizer's `.state`, as an attribute or by a string."""
    lines = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr in ("grad", "state"):
            owner, names = ast.unparse(node.value), [node.attr]
        elif isinstance(node, ast.Call) and has_such_a_string(node) and "attr" in ast.unparse(node):
            owner = ast.unparse(node.args[0]) if node.args else ""
            names = [one.value for one in node.args if isinstance(one, ast.Constant)]
        else:
            continue
        is_optimizer = owner.endswith(("optimizer", "optim", "opt", "member"))
        if ("grad" in names and owner != "torch.autograd") or ("state" in names and is_optimizer):
            lines.append(node.lineno)
    return lines


def test_gradients_and_optimizer_state_are_reached_through_the_backend():
    found = {
        path.relative_to(PACKAGE).as_posix(): lines
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "backends" and (lines := direct_uses(path.read_text()))
    }
    assert {name: lines for name, lines in found.items() if name not in EXEMPT} == {}
    assert EXEMPT.keys() == found.keys()


@pytest.mark.parametrize(
    "source",
    ["p.grad = None", "attrgetter('grad')", "getattr(p, 'grad')", "self._optimizer.state[p]"],
)
def test_each_way_to_name_them_is_found(source):
    assert direct_uses(source) == [1]
