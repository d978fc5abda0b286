"""Reads a secret from its file."""

import re
from pathlib import Path

import webencodings

from schemas.errors import UserError

_MAX_BYTES = 65_536


def decode_text(content: bytes) -> str:
    """UTF-8, or UTF-16 with its byte-order mark as PowerShell writes it. The ValueError quotes nothing."""
    try:
        text: str = webencodings.decode(content, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"not UTF-8 text, at line {line}; save it as UTF-8") from None
    # UTF-16 with no mark is valid UTF-8, with a NUL beside each letter.
    if "\0" in text[:2]:
        raise ValueError("not UTF-8 text; save it as UTF-8")
    return text


def read_secret(setting: str, path: str, failure: type[UserError] = UserError) -> str:
    """Its errors leave the path out, in case the secret itself was put there."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        text = decode_text(content) if len(content) <= _MAX_BYTES else ""
    except (OSError, ValueError) as error:
        raise failure(f"{setting} can't be read: {getattr(error, 'strerror', error)}") from None
    secret = text.strip("\r\n")
    if not secret:
        raise failure(f"{setting} must hold from 1 to {_MAX_BYTES:,} bytes")
    # Blank lines around it are dropped. Spaces on its own lines stay, since a password may have them.
    filled = [line for line in re.finditer(r"[^\r\n]+", secret) if line[0].strip()]
    return secret[filled[0].start() : filled[-1].end()] if filled else secret
