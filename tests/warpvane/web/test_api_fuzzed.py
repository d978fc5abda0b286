"""schemathesis, against /openapi.json: no 500, and every answer as described."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

from sinks.database.connection import Database
from tests.support import dashboard_fleet

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_no_request_is_a_server_error(postgres_url, write):
    with closing(Database(postgres_url)) as opened:
        dashboard_fleet.fill(opened)
    with dashboard_fleet.serving(postgres_url) as client:
        # Made-up names would get no further than a 404.
        known = {"query.cluster": "prod", "query.namespace": "mlops", "path.id": client.xid_on("hot-1")}
        known |= {
            "query.node": "hot-1",
            "query.id": "1",
            "query.workload": "pretrain",
            "query.name": "pretrain-0",
        }
        write(
            "[parameters]\n" + "".join(f'"{name}" = "{value}"\n' for name, value in known.items()),
            "known.toml",
        )
        write("", "unknown.toml")
        for config in ("known.toml", "unknown.toml"):
            options = "--phases", "fuzzing", "--max-examples", "5", "--seed", "1", "--checks", CHECKS
            program = Path(sys.executable).with_name("schemathesis")
            command = [program, "--config-file", config, "run", f"{client.base_url}/openapi.json", *options]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
