"""The patch helper, what a run says of a patch that fails, and the table of patches in the docs."""

import ast
import importlib
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

import autopilot
from autopilot import journal
from autopilot._torch import loop_hooks, patching
from autopilot._torch.patching import Patch
from autopilot.records import Note
from tests import toy

PACKAGE = Path(autopilot.__file__).parent


class Greeter:
    def greet(self):
        return "hello"


def loudly(greet):
    return lambda *args: greet(*args).upper()


def test_a_patch_of_an_instance_leaves_nothing_behind():
    greeter = Greeter()
    with Patch(greeter, "greet", loudly):
        assert (greeter.greet(), Greeter().greet()) == ("HELLO", "hello")
    assert vars(greeter) == {}


def test_a_patch_that_another_library_has_wrapped_stays_in_its_chain():
    class Own(Greeter):
        pass

    ours = Patch(Own, "greet", loudly)
    ours.apply()
    with Patch(Own, "greet", lambda greet: lambda self: greet(self) + "!"):
        ours.revert()
        assert Own().greet() == "HELLO!"
    ours.revert()
    assert "greet" not in vars(Own)


def test_each_listed_name_is_in_this_release_of_torch():
    listed = [make for name, make in vars(patching).items() if re.fullmatch("[A-Z][A-Z_]+", name)]
    found = []
    for make in listed:
        with make(lambda original: found.append(original) or (lambda: None)):
            pass
    assert len(found) == len(listed) > 0


def trained(meanwhile=lambda: None):
    """A short run's warnings, and whether its verdict is that it was partly unprotected."""
    model = toy.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with toy.wrap(model, optimizer) as pilot:
        toy.train(pilot, model, optimizer, 2)
        meanwhile()
        toy.train(pilot, model, optimizer, 2, first=3)
    notes = [one for one in journal.read(pilot.run_dir) if isinstance(one, Note)]
    return [n for n in notes if n.topic == "warning"], pilot.summary().verdict.level == "warn"


def test_a_name_that_torch_has_dropped_is_told_once_and_shows_in_the_verdict(monkeypatch):
    with monkeypatch.context() as release:
        for patch in loop_hooks._PATCHES:  # which an earlier test's open pilot may have left on
            patch.revert()
        release.delattr(nn.utils, "clip_grad_value_")
        (note,), unprotected = trained()
    assert "torch.nn.utils.clip_grad_value_" in note.message
    assert note.unprotected == "patch" and unprotected
    assert trained() == ([], False)


@pytest.mark.parametrize("protects", [True, False])
def test_a_patch_that_fails_during_a_run_is_told_too(protects):
    patch = Patch("torch.no_such_module.Class", "method", loudly, "all is lost", protects)
    (note,), unprotected = trained(lambda: [patch.apply(), patch.apply()])
    patch.revert()
    assert "all is lost" in note.message and unprotected == protects


def test_the_total_norm_is_torchs_own_and_each_gradients_norm_is_heard():
    class Listener(loop_hooks.LoopListener):
        def before_clip(self, call):
            heard.extend(float(call.norms[id(p.grad)]) for p in call.parameters)

    heard, listener, weights = [], Listener(), [nn.Parameter(torch.ones(n)) for n in (9, 16)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    foreach_norm = torch._foreach_norm
    loop_hooks.subscribe(listener)
    try:
        assert nn.utils.clip_grad_norm_(weights, 1.0) == 5
        assert heard == [3, 4] and torch._foreach_norm is foreach_norm
    finally:
        loop_hooks.unsubscribe(listener)


def modules():
    for path in PACKAGE.rglob("*.py"):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        yield name, list(ast.walk(ast.parse(path.read_text())))


def patched_names():
    """The name in each call to `Patch`, `_patch_of`, a fit's `patch` or a script's hooks."""
    trainers = set()  # Lightning is hooked under both of its names
    for module, nodes in modules():
        for node in nodes:
            match node:
                case ast.Call(_, [ast.Name("_hook_saves"), ast.List(names)]) | ast.Call(
                    ast.Name("_hook_saves"), [ast.List(names), _]
                ):
                    yield from (name.value for name in names)
                case ast.Call(_, [ast.Name("_hook_trainer"), library, name]):
                    trainers.add((library.value, name.value))
                case ast.Call(ast.Name(called) | ast.Attribute(_, called), [_, name, *_]) if (
                    called in ("Patch", "_patch_of", "patch")
                ):
                    if isinstance(name, ast.Constant):
                        yield name.value
                    elif isinstance(name, ast.Attribute):  # a constant of a module of private names
                        yield eval(ast.unparse(name), vars(importlib.import_module(module)))
    yield from (method for _, method in trainers)


def test_the_docs_list_each_patch_and_no_other():
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text()
    section = page.split("\n## Patches\n")[1].split("\n## ")[0]
    cells = [row.split("|")[2] for row in section.splitlines() if row.startswith("|")]
    listed = [name.split(".")[-1] for cell in cells for name in re.findall("`(.+?)`", cell)]
    no_attributes = ["code", "func"]  # one is in a built-in class's dict, and one in a closure
    assert Counter(listed) == Counter([*patched_names(), *no_attributes])


def test_nothing_imported_is_assigned_to_past_the_helper():
    assigned = set()
    for _, nodes in modules():
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        imported = {(a.asname or a.name).split(".")[0] for node in imports for a in node.names}
        for node in nodes:
            match node:
                case ast.Attribute(owner, name, ast.Store()) | ast.Call(
                    ast.Name("setattr"), [owner, ast.Constant(name), _]
                ) if re.sub(r"(\.\w+)+$", "", ast.unparse(owner)) in imported:
                    assigned.add(f"{ast.unparse(owner)}.{name}")
    assert assigned == {"threading.excepthook"}  # a hook that Python offers
