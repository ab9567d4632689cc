"""Edits journals as a careful forger would, so that tests reach the checks behind the checksums."""

import json
from pathlib import Path

from autopilot.config.loading import load_config
from autopilot.engine.engine import Engine
from autopilot.journal.io import seal


def load(path):
    """The lines as dicts, without their checksums."""
    lines = [json.loads(line) for line in Path(path).read_bytes().splitlines()]
    return [{key: value for key, value in line.items() if key != "crc32"} for line in lines]


def save(path, lines, checksums=True):
    """Writes the lines, each with a right checksum unless `checksums` is false."""
    encoded, running = [], 0
    for line in lines:
        text = json.dumps(line, separators=(",", ":")).encode() + b"\n"
        if checksums:
            text, running = seal(text, running)
        encoded.append(text)
    Path(path).write_bytes(b"".join(encoded))


def first(lines, kind, **fields):
    return next(x for x in lines if x["type"] == kind and fields.items() <= x.items())


def engine_state(decisions):
    """A whole stored state, for the start record of a made-up resume."""
    state = Engine(load_config({"defaults": False}), {}).state_dict()
    state["progress"]["decisions"] = decisions
    return state
