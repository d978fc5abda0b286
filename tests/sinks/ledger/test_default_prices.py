"""The default prices, under the names that drivers and node labels give."""

from decimal import Decimal

import pytest

from sinks.ledger.prices import Prices, PriceSettings
from tests.support.commands import run


@pytest.mark.parametrize(
    ("model", "price"),
    [
        ("NVIDIA GB200", "16"),
        ("nvidia-gb200", "16"),
        ("NVIDIA B200", "14.2416"),
        ("NVIDIA GB300", "18"),
        ("NVIDIA B300 SXM6 AC", "17.802"),
        ("NVIDIA-B300-SXM6-PC", "17.802"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "3.3631"),
        ("NVIDIA RTX PRO 6000 Blac...", "3.3631"),
        ("nvidia-rtx-pro-6000", "3.3631"),
        ("NVIDIA RTX 6000 Ada Generation", None),
        ("Quadro RTX 6000", None),
        ("NVIDIA RTX A6000", None),
        ("NVIDIA RTX PRO 5000 Blackwell", None),
        ("NVIDIA GB10", None),
        ("NVIDIA GH200 480GB", None),
    ],
)
def test_a_model_has_its_own_price_and_not_a_namesakes(model, price):
    rate = Prices(PriceSettings()).rate(model)
    assert (rate.usd_per_hour, rate.priced) == (Decimal(price or 1), price is not None)


def test_the_price_list_says_whose_each_price_is():
    lines = {line.split()[0]: line for line in run("cost", "prices").stdout.splitlines() if line.strip()}
    assert "Oracle on-demand, 2026-10-18" in lines["GB200"]
    assert "AWS on-demand, 2026-07-20" in lines["B300"]
