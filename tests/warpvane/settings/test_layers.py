from decimal import Decimal

import pytest

from schemas.errors import UserError
from sinks.ledger.prices import Prices, PriceSettings
from tests.support.commands import analyze, refusal, run_json
from tests.support.scenarios import Scenario
from warpvane.settings.all import Settings, load_settings

FILE = """
kafka.bootstrap_servers = "file:1"
prices.usd_per_hour.H100 = 2.1

[detection.throttling]
hold_s = 60
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_beat_variables_which_beat_the_file(write, encoding):
    file = write(FILE.replace("\n", "\r\n").encode(encoding), "warpvane.toml")
    environ = {"WARPVANE_KAFKA_BOOTSTRAP_SERVERS": "env:1", "WARPVANE_CONFIG": str(file)}
    assert load_settings(file, {}, {}).kafka.bootstrap_servers == "file:1"
    assert load_settings(None, environ, {}).kafka.bootstrap_servers == "env:1"
    settings = load_settings(None, environ, {("kafka", "bootstrap_servers"): "flag:1"})
    assert (settings.kafka.bootstrap_servers, settings.detection.throttling.hold_s) == ("flag:1", 60)
    assert settings.prices.usd_per_hour == {"H100": Decimal("2.1")}


def test_variables_are_converted_and_kubernetes_own_are_ignored():
    environ = {"WARPVANE_DETECTION_WINDOW_S": "60", "WARPVANE_DATABASE_AUTO_MIGRATE": "false"}
    settings = load_settings(None, environ, {})
    assert (settings.detection.window_s, settings.database.auto_migrate) == (60, False)
    assert (
        load_settings(None, {"WARPVANE_PORT": "tcp://x", "WARPVANE_KAFKA_SERVICE_HOST": "x"}, {})
        == Settings()
    )
    with pytest.raises(UserError, match="did you mean WARPVANE_DATABASE_URL"):
        load_settings(None, {"WARPVANE_DATABSE_URL": "x"}, {})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[detection.throttling]\nhold = 5", "did you mean detection.throttling.hold_s?"),
        ("[detecton]\n", "did you mean detection?"),
        ("[kafka]\nwebhook_url = 'x'", "did you mean notify.webhook_url?"),
        ("[detection.throttling]\nhold_s = -1", "detection.throttling.hold_s: Expected `int` >= 1"),
        ("[prices.usd_per_hour]\nH100 = -1", "the price of H100"),
        ("[prices.usd_per_hour]\nH100 = nan", "the price of H100"),
        ("[notify]\nwebhook_url = 'hooks.example/hunter2'", "webhook_url must be an http"),
        ("kafka.bootstrap_servers = 'h:9o92'", "HOST:PORT"),
        ("kafka = 5", "line 1: kafka: must be a table"),
        ("[kafka", "not valid TOML"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * 2_000_000, "limit of 1 MiB"),
        (b"\xff\x00\xfe", "not UTF-8"),
    ],
    ids=range(13),
)
def test_a_bad_file_gets_one_line(content, cause, write):
    line = refusal("lemons", "--config", write(content, "bad.toml"))
    assert cause in line
    assert "hunter2" not in line


@pytest.mark.parametrize(
    ("model", "usd_per_hour"),
    [
        ("NVIDIA H100 80GB HBM3", "6.88"),
        ("NVIDIA A100-SXM4-40GB", "2.7447"),
        ("NVIDIA A100 80GB PCIe", "3.4309"),
        ("Tesla V100-SXM2-32GB", "3.9015"),
        ("nvidia-l4", "0.8048"),
        ("NVIDIA L40S", "1.861"),
        ("NVIDIA L40", None),
        ("NVIDIA GH200 480GB", None),
        ("NVIDIA RTX A1000", None),
        ("", None),
    ],
)
def test_default_prices_match_whole_words(model, usd_per_hour):
    assert Prices(PriceSettings()).rate(model) == (Decimal(usd_per_hour or 1), usd_per_hour is not None)


def test_a_users_price_beats_a_more_exact_default(write):
    assert Prices(PriceSettings({"a100": Decimal(1)})).rate("NVIDIA A100 80GB PCIe") == (1, True)
    table = write(Scenario(60, 1, every_s=60).csv())
    assert analyze(table, "--price", "H100=2.50", "--price", 9)["cost"]["total_usd"] == 2.5


def test_a_mistake_in_detection_stops_no_command_that_has_no_use_for_it(write):
    file = write("[prices]\ncurrency = 'EUR'\n[detection.throttling]\nhold = 5", "bad.toml")
    assert run_json("cost", "prices", "--config", file)["currency"] == "EUR"
