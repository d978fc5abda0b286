"""Takes the queries from the manual, so that those which are tested and timed are those which people copy."""

import re
from pathlib import Path

_FILE = Path(__file__).parents[2] / "docs" / "queries.sql"
# What the examples ask about.
INCIDENT_ID, SERIAL = "4214f0c1d2e3a4b5", "1654922007531"


def documented_queries() -> dict[str, str]:
    """By their headings, in order."""
    return dict(re.findall(r"(?ms)^-- (\d+\. [^\n]+)\n(.*?;\n)", _FILE.read_text()))
