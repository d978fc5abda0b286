"""What a test does when something that it needs is not on this machine."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(what):
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI needs {what}", pytrace=False)
    pytest.skip(f"needs {what}")


def public_data(name):
    """A file of other projects' public data, which is kept outside this repository."""
    folder = Path(os.environ.get("TEST_DATA_DIR", ROOT.parent / "shared" / "data"))
    if not (folder / name).exists():
        missing("the public recordings; set TEST_DATA_DIR (see docs/development.md)")
    return folder / name
