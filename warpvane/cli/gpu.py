"""`gpu`: one card's record, wherever the card is now."""

from typing import Annotated

import typer

from schemas.clock import to_ms
from schemas.errors import UserError
from schemas.text import counted, listed
from sinks.clock import wall_clock
from sinks.history.gpu_search import GpuPlacement, find_cards
from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import (
    ConfigOption,
    DatabaseOption,
    JsonOption,
    common_settings_from,
    print_json,
)
from warpvane.web.views.fleet import FleetView
from warpvane.web.views.gpu_page import gpu_detail
from warpvane.web.views.vendor_report import vendor_report
from warpvane.web.views.view_cache import ViewCache

_MATCHES_SHOWN = 8


def gpu(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A card's serial or UUID, or a part of one.")],
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Print a card's places, Xids and hardware faults, even if it has been moved or pulled.

    Example: warpvane gpu 1654922007531  # The record to attach to a vendor return
    Example: warpvane gpu GPU-1a2b3c4d --json  # With all of its incidents, for a script
    """
    prices = common_settings_from(config).price_list()
    with open_database(config, database) as (opened, _):
        card = _only_one(name, find_cards(opened, name))
        view = FleetView(opened, prices, ViewCache(opened, prices).cluster_views(), to_ms(wall_clock()))
        detail = gpu_detail(view, card.cluster, card.node, card.id)
        if as_json:
            print_json(detail)
        else:
            print(vendor_report(view, detail), end="")


def _only_one(name: str, cards: list[GpuPlacement]) -> GpuPlacement:
    wanted = name.strip().lower()
    whole = [each for each in cards if wanted in ((each.serial or "").lower(), (each.uuid or "").lower())]
    if not (cards := whole or cards):
        raise UserError(f"no node has listed a card whose serial or UUID contains {name!r}")
    if len(cards) > 1:
        names = [f"{each.uuid or each.serial} (last in {each.node})" for each in cards]
        raise UserError(f"{name!r} matches {counted(len(cards), 'card')}: {listed(names, _MATCHES_SHOWN)}")
    return cards[0]
