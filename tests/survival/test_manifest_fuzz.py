"""Whatever a manifest says, a resume gives a run or a named error, and never a traceback."""

import json
import os
import random
import shutil
import zlib
from pathlib import Path

import torch

import autopilot
from autopilot.errors import AutopilotError
from tests import toy

CASES = int(os.environ.get("FUZZ_CASES", "40"))
VALUES = [None, True, -1, 0, 3, 10**30, 0.5, "", "NaN", "../x", [], [[]], ["best"], {}, {"a": 1}]
MANIFEST = Path("run/checkpoints/step-000000004/manifest.json")


def train(run_dir, steps):
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters())
    config = toy.QUIET | {"checkpoint": {"every_steps": 4}}
    with autopilot.wrap(model, optimizer, config=config, run_dir=run_dir, resume=True) as pilot:
        start = pilot.steps
        for step in pilot.batches(range(start, steps)):
            pilot.step(toy.loss_of(model), toy.batch(step))
    return start


def mutate(stored, chance):
    """Replaces, removes or renames one entry, and returns what it did."""
    holder, path = stored, []
    while True:
        # The engine's state is one value here: its own parser has tests of its own.
        key = chance.choice([*holder] if isinstance(holder, dict) else range(len(holder)))
        path.append(key)
        opens = holder[key] and isinstance(holder[key], dict | list) and key != "engine"
        if not opens or chance.random() < 0.2:
            break
        holder = holder[key]
    value, how = chance.choice(VALUES), chance.choice(["replace", "replace", "remove", "rename"])
    if how == "replace":
        holder[key] = value
    elif (old := holder.pop(key)) and how == "rename" and isinstance(holder, dict):
        holder[str(value)] = old
    return how, path, value


def test_a_manifest_with_a_valid_checksum_and_any_content():
    train("whole", 4)
    chance, endings = random.Random(0), set()
    for _ in range(CASES):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("whole", "run")
        stored = json.loads(MANIFEST.read_text())
        del stored["crc32"]
        change = mutate(stored if chance.random() < 0.1 else stored["checkpoint"], chance)
        stored["crc32"] = zlib.crc32(json.dumps(stored, sort_keys=True).encode())
        MANIFEST.write_text(json.dumps(stored))
        try:
            endings.add(train("run", 5))
        except AutopilotError:
            endings.add("refused")
        except Exception as error:
            raise AssertionError(change) from error
    assert {0, 4} <= endings <= {0, 4, "refused"}  # few mutations are refused
