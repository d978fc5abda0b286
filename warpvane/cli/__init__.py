"""The `warpvane` command. Each subcommand has a file of its name, and tree.py lists them."""

import os
import sys

from schemas.errors import UserError
from warpvane.cli.loading import loading_modules
from warpvane.terminal import filter_output


def _run(arguments: list[str]) -> None:
    if instruction := os.environ.get("_WARPVANE_COMPLETE"):
        from warpvane.cli.completion import SHELLS, complete

        if instruction in SHELLS:
            sys.exit(complete(SHELLS[instruction], os.environ))
    if arguments[:1] == ["collect"]:
        from warpvane.cli.collect import collect, plain_options

        if (options := plain_options(arguments[1:])) is not None:
            collect(**options)
            sys.exit(0)
    # Our matrices are small, and on a busy machine threads make their arithmetic several times slower.
    # numpy and scipy read this as they load.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with loading_modules():
        from warpvane.cli.tree import root_app

    root_app()(prog_name="warpvane")


def main() -> None:
    filter_output()
    try:
        _run(sys.argv[1:])
    except UserError as error:
        from warpvane.cli.shared.options import warn

        warn(str(error))
        sys.exit(2)
