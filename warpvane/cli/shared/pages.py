"""Checks and writes the file that `--html` names."""

import os
from pathlib import Path

from schemas.errors import UserError


def check_page(page: Path) -> None:
    """Runs before the reading, which may be long. In `--html gpus.csv` the page's name was left out."""
    try:
        if page.is_dir() or not os.access(page if page.exists() else page.parent, os.W_OK):
            raise UserError(f"--html {page}: a file can't be written there")
        if page.is_file() and page.stat().st_size and page.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"--html would overwrite {page}; name the page, as in --html report.html")
    except OSError as error:
        raise UserError(f"--html {page}: {error.strerror}") from error


def write_page(page: Path, text: str) -> None:
    try:
        page.write_text(text, "utf-8", "replace")
    except OSError as error:
        raise UserError(f"--html {page}: {error.strerror}") from error
