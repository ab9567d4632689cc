"""Keeps on disk whatever autopilot has no part in: data sets, trained weights, peers' results.

An entry is keyed by the source that made it, so checkouts can share the folder, and an edit voids
only what depends on it. The folder can be deleted at any time.
"""

import ast
import hashlib
import io
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch

Value = TypeVar("Value")

FOLDER_VARIABLE = "AUTOPILOT_BENCHMARK_CACHE"


def folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get(FOLDER_VARIABLE) or shared / "autopilot-benchmarks")


@cache
def code_of(module: str) -> str:
    """A hash of a module of this package and those it imports, less comments and docstrings."""
    path = Path(__file__).with_name(module.rpartition(".")[2] + ".py")
    tree = ast.parse(path.read_text("utf-8"))
    imported = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
        elif isinstance(node, ast.ImportFrom) and node.module == __package__:
            imported += [f"{__package__}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and str(node.module).startswith(f"{__package__}."):
            imported.append(str(node.module))
    return hashlib.sha256("".join([ast.dump(tree), *map(code_of, imported)]).encode()).hexdigest()


def entry(*key: object) -> Path:
    # Results are compared bit for bit, and the bits depend on the build and the instruction set.
    platform = sys.version, torch.__version__, torch.backends.cpu.get_cpu_capability()
    return folder() / hashlib.sha256(repr((key, platform)).encode()).hexdigest()[:24]


def write(path: Path, content: bytes) -> None:
    """Writes in one move, since other processes may be reading."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)


def tensors(make: Callable[[], Value]) -> Value:
    """What a module-level function returns, computed once. It leaves the generator as it was."""
    path = entry(make.__qualname__, code_of(make.__module__))
    if not path.exists():
        content = io.BytesIO()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            torch.save(make(), content)
        write(path, content.getvalue())
    value: Value = torch.load(path, weights_only=True)
    return value
