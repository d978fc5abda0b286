"""Runs a container's command and environment as a local process, since tests have no container engine."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.requirements import ROOT
from tests.support.services import Server, run_checked

ENTRYPOINT = json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text())[1])
# All that it inherits. As in the image, `warpvane` and its `python` come first.
_BARE = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


class Container:
    """`places` has the hosts, ports and paths that are elsewhere here. Nothing else is changed."""

    def __init__(self, folder, command, environment, places):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self._places = {"0.0.0.0": "127.0.0.1"} | {key: str(value) for key, value in places.items()}
        self.command = [self.moved(word) for word in command]
        self.environment = _BARE | {name: self.moved(value) for name, value in environment.items()}

    def moved(self, text):
        known = "|".join(map(re.escape, sorted(self._places, key=len, reverse=True)))
        return re.sub(rf"(?<![\w.-])({known})(?![\w-])", lambda match: self._places[match[0]], text)

    def run(self, *command):
        """Its own command, unless another is given."""
        return run_checked(command or self.command, cwd=self.folder, env=self.environment)

    def start(self):
        return Server(self.command, self.folder, lambda _: True, signal.SIGTERM, env=self.environment)

    def succeeds(self, command):
        """As `docker exec` would run it."""
        moved = [self.moved(word) for word in command]
        return subprocess.run(moved, env=self.environment, capture_output=True).returncode == 0
