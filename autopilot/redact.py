"""Makes text safe to store and to show: no credentials, and no control characters.

Every function here takes time in proportion to the length of its text.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

# What follows a scheme, up to the next one. One slash is enough, since `Path` drops the second.
_AFTER_SCHEME = re.compile(r"(?:(?<=[A-Za-z0-9]{2}):/|:/(?=/))/?((?:[^\s:]|:(?!//))*+)")
_AUTHORITY = re.compile(r"[^/?#]*")
_ADDRESS_AND_PORT = re.compile(r"(?:localhost|[\d.]+|\[[^\]]*\]):\d+|\[[^\]]*\]")
_PARAMETER = re.compile(r"[?&;#]([\w.%-]*+)=")
_SECRET_NAME = re.compile(
    r"token|key|secret|passw(?:or)?d|pwd|sig|credential|auth|^(?:pass|pw|code|jwt|sas)$", re.I
)
_SECRET_VALUE = re.compile(r"\{[^}\s]*\}?|[^\s&;\"']+")
_OTHER_VALUE = re.compile(r"[^\s&;\"'?#]*")
_MAX_NESTING = 3  # of percent-encoded values within one another
# Control characters, line separators, direction overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_SECRET_VARIABLE = re.compile(r"(TOKEN|SECRET|PASSWORD|(API|ACCESS|SECRET)_KEY)$")
# A short value, a plain word such as "services", or a host's name also occurs in honest text.
_GUESSABLE = re.compile(r".{0,7}|[a-z_]{0,15}|[a-z\d-]+(\.[a-z\d-]+)+", re.DOTALL)

_known_secrets: list[str] = []  # the longest first, since one may hold another


def remember_secrets(addresses: Iterable[str], environment: Mapping[str, str]) -> None:
    """Makes `redact` remove the tokens in these addresses and variables, wherever they occur."""
    values = {value for name, value in environment.items() if _SECRET_VARIABLE.search(name)}
    for address in addresses:
        values.update(re.split(r"[/:@?&=#]", address.partition("://")[2]))
    values |= {form for value in values for form in (unquote(value), quote(value, errors="ignore"))}
    secrets = {value for value in values if not _GUESSABLE.fullmatch(value)}
    _known_secrets[:] = sorted({*_known_secrets, *secrets}, key=len, reverse=True)


def redact(text: str) -> str:
    """`text` without a known secret, a URI's user and password, or its secret query values."""
    for secret in _known_secrets:
        text = text.replace(secret, "***")
    return _redact(text, _MAX_NESTING)


def redact_within(value: Any) -> Any:
    """`value` with `redact` applied to each string in its dicts and lists, keys included."""
    if isinstance(value, dict):
        return {redact_within(key): redact_within(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_within(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def printable(text: str) -> str:
    """`text` on one line, with each character that a terminal would act on spelled as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _redact(text: str, nesting: int) -> str:
    if "@" in text:
        text = _AFTER_SCHEME.sub(_without_userinfo, text)
    return _mask_parameters(text, nesting) if "=" in text else text


def _without_userinfo(match: re.Match[str]) -> str:
    rest = match[1]
    authority = _match(_AUTHORITY, rest, 0)
    # A password may hold an unescaped slash, so a colon makes everything before the last @ suspect.
    # Only a plain address with a port, or an @ that opens a part of the path, is taken at its word.
    before_at = authority.partition("@")[0]
    has_password = ":" in before_at and not _ADDRESS_AND_PORT.fullmatch(authority)
    end = rest.rfind("@") if has_password else authority.rfind("@")
    if end >= len(authority) and rest[end - 1] == "/" and before_at.rpartition(":")[2].isdigit():
        end = authority.rfind("@")
    return match[0][: match.start(1) - match.start()] + rest[end + 1 :]


def _mask_parameters(text: str, nesting: int) -> str:
    parts, copied, position = [], 0, 0
    while parameter := _PARAMETER.search(text, position):
        start = parameter.end()
        if _SECRET_NAME.search(parameter[1]):
            value, is_secret = _match(_SECRET_VALUE, text, start), True
        else:  # it may hold an encoded URI or ODBC connection string
            value = _match(_OTHER_VALUE, text, start)
            inner = f";{unquote(value)}"
            is_secret = nesting > 0 and "%" in value and _redact(inner, nesting - 1) != inner
        position = start + len(value)
        if value and is_secret:
            parts += [text[copied:start], "***"]
            copied = position
    return "".join(parts) + text[copied:]


def _match(pattern: re.Pattern[str], text: str, position: int) -> str:
    found = pattern.match(text, position)
    return found[0] if found else ""
