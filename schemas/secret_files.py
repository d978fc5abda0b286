"""Reads a secret from its file."""

from pathlib import Path

from schemas.errors import UserError

_MAX_BYTES = 65_536


def read_secret(setting: str, path: str, failure: type[UserError] = UserError) -> str:
    """Its errors leave the path out, in case the secret itself was put there."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        secret = content.decode("utf-16" if utf16 else "utf-8-sig").strip("\r\n")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise failure(f"{setting} can't be read: {cause}") from None
    if not secret or len(content) > _MAX_BYTES:
        raise failure(f"{setting} must hold from 1 to {_MAX_BYTES:,} bytes")
    return secret
