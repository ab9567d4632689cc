"""The `notify` key: the addresses that get a run's notifications. They are secrets."""

import re
from typing import Annotated, Any

from pydantic import PlainValidator, SecretStr, WithJsonSchema

from autopilot.core.settings import reject

_URL = re.compile(r"[A-Za-z][\w+.-]*://")


def _addresses(value: Any) -> tuple[SecretStr, ...]:
    """No message from here may quote what was given."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    addresses = []
    for index, item in enumerate(items):
        text = item.get_secret_value() if isinstance(item, SecretStr) else item
        if not isinstance(text, str) or not _URL.match(text.strip()):
            reject("expected a URL, such as https://... or slack://...", at=(index,))
        addresses.append(SecretStr(text.strip()))
    return tuple(addresses)


_ONE = {"type": "string", "pattern": f"^{_URL.pattern}"}
Addresses = Annotated[
    tuple[SecretStr, ...],
    PlainValidator(_addresses),
    WithJsonSchema({"anyOf": [_ONE, {"type": "array", "items": _ONE}, {"type": "null"}]}),
]
