"""The running checksum of a journal, from format 2 on.

A line may end with the key `crc32`, whose value is the CRC-32 of every byte of the file before that
key. The writer adds it to each record that is not a routine step, and to the last line of each
write. It shows damage and careless edits. It is no signature: anyone can compute it again.
"""

from dataclasses import dataclass
from zlib import crc32

_KEY = b',"crc32":"'
_SUFFIX = _KEY + b'%08x"}\n'
_LENGTH = len(_SUFFIX % 0)


def seal(lines: bytes, running: int) -> tuple[bytes, int]:
    """Adds the checksum to the last of `lines`, which follow bytes whose CRC is `running`.

    Returns the sealed lines and the CRC after them.
    """
    body = lines[:-2]  # without the last line's closing brace and newline
    running = crc32(body, running)
    suffix = _SUFFIX % running
    return body + suffix, crc32(suffix, running)


@dataclass(slots=True)
class ChecksumVerifier:
    """Follows a journal from its first line, and notes the first checksum that is wrong."""

    lines: int = 0
    last_good_line: int = 0  # the lines up to this one are as they were written
    problem: str | None = None
    _running: int = 0

    def add(self, line: bytes, required: bool) -> None:
        """Checks the next line. With `required`, it is one that must carry a checksum."""
        self.lines += 1
        if line.endswith(b'"}\n') and line.startswith(_KEY, -_LENGTH):
            if line[-_LENGTH:] != _SUFFIX % crc32(line[:-_LENGTH], self._running):
                self._fail("does not match")
            elif self.problem is None:
                self.last_good_line = self.lines
        elif required:
            self._fail("is missing")
        self._running = crc32(line, self._running)

    def _fail(self, how: str) -> None:
        first, last = self.last_good_line + 1, self.lines
        where = f"line {last}" if first == last else f"lines {first} to {last}"
        self.problem = self.problem or (
            f"the checksum of line {last} {how}, so the journal was changed at {where}"
        )
