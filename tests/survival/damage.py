"""Checkpoint files that pass their checksums and still must not be loaded."""

import json
import os
import zlib


def sign(folder, **changes):
    """Makes the checksums fit again."""
    stored = json.loads((folder / "manifest.json").read_text())
    del stored["crc32"]
    for name in stored["checkpoint"]["files"]:
        data = (folder / name).read_bytes()
        stored["checkpoint"]["files"][name] = {"bytes": len(data), "crc32": zlib.crc32(data)}
    stored |= changes
    stored["crc32"] = zlib.crc32(json.dumps(stored, sort_keys=True).encode())
    (folder / "manifest.json").write_text(json.dumps(stored))


class Pickled:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)
