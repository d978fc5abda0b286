"""The benchmark of commands and routes keeps up with the program."""

import re

from benchmarks.collector import steady_growth
from benchmarks.queries.cases import EXAMPLES, command_cases, route_cases
from warpvane.cli.tree import whole_tree
from warpvane.settings.all import Settings
from warpvane.web.app import create_app, open_services


def test_every_command_and_route_has_what_it_requires(one_database):
    commands = list(command_cases())
    routes = list(route_cases(create_app(open_services(one_database, Settings())).openapi()))
    assert {"lemons", "repair log", "GET /api/v1/goodput", "GET /metrics"} <= {
        o.line for o in commands + routes
    }
    assert {
        name for each in commands + routes for name in re.findall(r"\{(\w+)\}", each.line)
    } <= EXAMPLES.keys()
    tree = whole_tree()
    for case in commands:
        command, words = tree, re.sub(r"\{\w+\}", "1", case.line).split()
        while words and words[0] in getattr(command, "commands", {}):
            command = command.commands[words.pop(0)]
        command.make_context("warpvane", words)


def test_the_collectors_benchmark_tells_a_step_from_a_leak():
    stepped = [70 + (n > 25) - 2 * (n > 60) + 0.9 * (n % 7 > 0) for n in range(100)]
    assert steady_growth(stepped) == 0
    assert steady_growth([mib + n / 100 for n, mib in enumerate(stepped)]) > 0.5
