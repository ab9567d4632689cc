"""Reads a YAML file, and maps its keys to line numbers for errors."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from autopilot.errors import ConfigError

_MAX_BYTES = 256 * 1024
_MAX_VALUES = 10_000
_MAX_DEPTH = 30
_MAX_INLINE = 1000  # characters
_TOO_LARGE = f"too large: it expands to over {_MAX_VALUES:,} values or {_MAX_DEPTH} levels"


class YamlFile:
    """A parsed YAML file, checked for its size and for repeated keys."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on ~name)
        text = self._read()
        self._values = 0
        try:
            self._root: Node | None = YAML(typ="safe", pure=True).compose(text)
            self._check(self._root)
            self.data: Any = YAML(typ="safe", pure=True).load(text)
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            problem = ", ".join(filter(None, (error.context, error.problem)))
            if "\\t" in problem:
                problem = "a tab is used to indent; YAML needs spaces"
            elif "'`'" in problem:
                problem = "remove the Markdown fence (```) around it"
            raise self._error(mark.line if mark else 0, f"not valid YAML: {problem}") from None
        except RecursionError:
            raise self._error(0, _TOO_LARGE) from None
        except ConfigError:
            raise
        except Exception as error:  # a bad tag, escape or directive raises all kinds
            problem = str(error).partition("\n")[0]
            raise ConfigError(f"{self.path}: not valid YAML: {problem}") from None

    def blank_keys(self) -> set[str]:
        """Returns the top-level keys that have no value at all, as opposed to `null`."""
        pairs = self._root.value if isinstance(self._root, MappingNode) else ()
        return {key.value for key, value in pairs if value.value == "" and not value.style}

    def line_of(self, location: Sequence[str | int]) -> int:
        """Returns the line, from 1, of the deepest part of `location` that is in the file."""
        node = self._root
        line = node.start_mark.line if node else 0
        for part in location:
            if isinstance(node, SequenceNode) and isinstance(part, int) and part < len(node.value):
                node = node.value[part]
                line = node.start_mark.line
            elif isinstance(node, MappingNode):
                for key, value in node.value:
                    if key.value == part:
                        node, line = value, key.start_mark.line
                        break
        return int(line) + 1

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self.path}, line {line + 1}: {message}")

    def _read(self) -> str:
        try:
            with self.path.open("rb") as file:
                raw = file.read(_MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"cannot read {self.path}: {error.strerror}") from None
        if len(raw) > _MAX_BYTES:
            raise ConfigError(f"{self.path} is over {_MAX_BYTES // 1024} KB: not a policy file")
        text = raw.decode(json.detect_encoding(raw), "replace")
        # Web pages and word processors paste no-break spaces, and DOS ends files with Ctrl-Z.
        return text.replace("\u00a0", " ").rstrip("\x1a")

    def _check(self, node: Node | None, depth: int = 0) -> None:
        """Refuses repeated keys, and a file that aliases would expand to a huge size."""
        self._values += 1
        if node and (self._values > _MAX_VALUES or depth > _MAX_DEPTH):
            raise self._error(node.start_mark.line, _TOO_LARGE)
        if isinstance(node, SequenceNode):
            for item in node.value:
                self._check(item, depth + 1)
        elif isinstance(node, MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line
                if not isinstance(key, ScalarNode):
                    raise self._error(line, "a key must be a plain name")
                if key.value in lines:
                    first = lines[key.value] + 1
                    raise self._error(line, f"the key '{key.value}' is repeated from line {first}")
                lines[key.value] = line
                self._check(value, depth + 1)


def parse_value(text: str) -> Any:
    """Parses a few words of YAML from the command line or a tag."""
    if len(text) > _MAX_INLINE:
        raise ConfigError(f"{text[:40]!r}... is over {_MAX_INLINE:,} characters")
    try:
        if any(isinstance(event, AliasEvent) for event in YAML(typ="safe", pure=True).parse(text)):
            raise ValueError("an alias (*) is not allowed here")  # it could expand without limit
        return YAML(typ="safe", pure=True).load(text)
    except Exception as error:  # a bad tag, escape or directive raises all kinds
        problem = str(getattr(error, "problem", None) or error).partition("\n")[0]
        raise ConfigError(f"{text[:80]!r} is not valid YAML: {problem}") from None
