"""Real Chromium."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.fast import skip_if_no_servers
from tests.support.requirements import missing

# The headless shell is the same engine without the browser's own interface, at about half the cost.
_PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    skip_if_no_servers()
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if not program:
        missing("Chromium")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program)) as launched,
    ):
        yield launched
