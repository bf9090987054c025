"""Redacts the credentials in URLs, such as a network camera's, from logs, errors and files."""

from __future__ import annotations

import re
from typing import Any, TextIO

HIDDEN = "***"

_IN_URL = r"(?:(?!://)\S)"  # up to a space, or to the next URL
# People paste passwords unescaped, so one runs to the last @ of its URL. It may even hold spaces,
# unless it begins as a port does. A path that looks like a password is hidden too.
_PASSWORD = re.compile(
    rf"(://[^\s:/\[]*:)(?:{_IN_URL}*@|(?!\d+(?!\w))(?:(?!://)[^@\n])*@(?:{_IN_URL}*@)?)"
)
_TOKEN_AS_USER = re.compile(r"(?<=://)[^\s:/?#]+@(?![^\s:/?#]*:\*\*\*@)")
_URL = re.compile(r"://(?:(?!#token=)\S)+")  # the dashboard's link is there to be shown
# Some cameras take their parameters in the path: /user=admin_password=secret_channel=1
_SECRET_PARAMETER = re.compile(
    r"((?:pass|pas(?==)|pwd|pw(?==)|psw|token|key|auth|secret|sig|credential)[\w-]{0,20}=)"
    r"""[^&]+?(?=&|["'][,:\]}]|["'.,:)]*$)""",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """Return `text` with the password, token or key of every URL in it replaced by ***."""
    text = _PASSWORD.sub(rf"\1{HIDDEN}@", text)
    text = _TOKEN_AS_USER.sub(f"{HIDDEN}@", text)
    return _URL.sub(lambda url: _SECRET_PARAMETER.sub(rf"\1{HIDDEN}", url[0]), text)


def redact_values(value: Any) -> Any:
    """Redact every string in a setting, or in a table of settings."""
    if isinstance(value, dict):
        return {key: redact_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(redact_values, value))
    return redact(value) if isinstance(value, str) else value


def is_redacted(text: str) -> bool:
    """Whether a URL in `text` has *** where its credentials were."""
    return HIDDEN in text and redact(text.replace(HIDDEN, "x")) == text


class RedactingStream:
    """Wraps standard error, to redact the warnings and tracebacks of third-party code."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
