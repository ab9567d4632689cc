"""Keeps credentials out of whatever is stored or shown."""

import re

_USERINFO = re.compile(r"(?<=://)[^\s/?#]*@|(?<=://)[^\s/:@]*:(?!\d+[/?#])[^\s]*@")
_SECRET_PARAMETER = re.compile(
    r"(?i)([?&;][\w.-]*(?:token|key|secret|passw(?:or)?d|pwd|sig(?:nature)?|credential|auth)"
    r"[\w.-]*=)[^\s&;\"']+"
)


def redact(text: str) -> str:
    """`text` without the user, password and secret query values of any URI in it."""
    return _SECRET_PARAMETER.sub(r"\1***", _USERINFO.sub("", text))
