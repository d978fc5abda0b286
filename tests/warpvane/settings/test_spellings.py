"""A settings file or a secret as people write it gives the clean one's result, or says where and why not."""

import random
import re
from decimal import Decimal

import pytest

from schemas.errors import UserError
from schemas.incidents import encode_json
from schemas.secret_files import read_secret
from warpvane.settings.all import Settings, load_settings
from warpvane.settings.layers import defaults, has_variable, variable_of

CLEAN = """\
[service]
listen = "9471"

[prices]
currency = "EUR"

[prices.usd_per_hour]
H100 = 2.1
"RTX 4090" = 0.35

[[prices.rates]]
per_hour = 1.5
capacity = "on_demand"

[[prices.rates]]
from = 2026-04-22
cluster = "prod"
per_hour = 1.25

[[billing.teams]]
name = "vision"
cost_centre = "4711"
namespaces = ["vision"]

[notify]
shadow = true
digest_at = "08:00"

[[detection.overrides]]
set.hang.severity = "off"
set.hang.hold_s = 600
"""


@pytest.fixture
def load(write):
    return lambda content, flags=None: load_settings(write(content, "w.toml"), {}, flags or {})


def retyped(old, new):
    """The file, and the number of the line that changed."""
    return CLEAN.replace(old, new, 1), CLEAN[: CLEAN.index(old)].count("\n") + 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"9471"', "9471"),
        ('"EUR"', '"eur"'),
        ("2.1", '" 2.10 "'),
        ('"on_demand"', '"On-Demand"'),
        ('"prod"', '"prod\u00a0"'),
        ('"4711"', "4711"),
        ('["vision"]', '"vision"'),
        ("true", '"Yes"'),
        ('"off"', '"OFF"'),
        ("600", '"600"'),
    ],
)
def test_another_spelling_gives_the_same_settings(old, new, load):
    assert load(retyped(old, new)[0]) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "fix"),
    [
        ("2.1", '"1,250"', "prices.usd_per_hour.H100: must be a number"),
        ("0.35", "-1", "the price of RTX 4090 must be from 0"),
        ("1.25", '"€1.25"', "prices.rates, number 2, per_hour: must be a number"),
        ("per_hour = 1.25", "per_hr = 1.25", "did you mean per_hour?"),
        ("2026-04-22", '"01/02/2026"', "number 2: from must be a date"),
        ("[[prices.rates]]\nfrom = 2026-04-22", "[[prices.rates]]\nmodel = '-'", "number 2: '-' is not"),
        ('"on_demand"', '"cheap"', "must be one of on_demand, owned"),
        ('"prod"', '["a", "b"]', "cluster: must be text"),
        ("[[billing.teams]]", "[billing.teams]", "[[two brackets]]"),
        ("[notify]", "[[notify]]", "one [notify] heading"),
        ('"08:00"', '"8am"', "digest_at must be a time"),
        ("600", '"10m"', "number 1, set.hang.hold_s: must be a whole number"),
    ],
)
def test_a_slip_is_refused_with_its_line_and_its_fix(old, new, fix, load):
    text, line = retyped(old, new)
    with pytest.raises(UserError) as refused:
        load(text)
    assert re.search(rf"line {line}\b", str(refused.value))
    assert fix in str(refused.value)


@pytest.mark.parametrize(
    "line",
    ["token = hunter2", "token = “hunter2”", 'token = "hunter2', "token: hunter2", "token =", "port = 2"],
)
@pytest.mark.parametrize("end", ["", "\n"])
def test_invalid_toml_is_refused_with_its_line_and_without_its_text(line, end, load):
    with pytest.raises(UserError, match=r"w\.toml: not valid TOML: .*line 3, column \d+") as refused:
        load(f"[web]\nport = 1\n{line}{end}")
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize(
    ("old", "new", "doubt"),
    [
        ('"RTX 4090"', "h100", "the same model as 'H100', whose price is used"),
        ('"RTX 4090"', '"\u041d200"', "U+041D is not ASCII"),
        ('"RTX 4090"', "fallback_usd_per_hour", "under [prices]"),
        ('"prod"', '"Prod"', "in lower case"),
        ('["vision"]', '["vision, speech"]', "no such name has a comma"),
    ],
)
def test_what_can_match_nothing_is_a_warning_so_that_services_still_start(old, new, doubt, load, caplog):
    text, line = retyped(old, new)
    assert load(text).price_list().rate("NVIDIA H100", capacity="spot", at_ms=0) == (Decimal("2.1"), True)
    (warning,) = caplog.messages
    assert f"w.toml, line {line}: " in warning
    assert doubt in warning


def test_a_flag_replaces_a_price_however_the_file_spells_its_model(load):
    settings = load('prices.usd_per_hour."NVIDIA H100" = 2', {("prices", "usd_per_hour", "h100"): "3"})
    assert settings.price_list().rate("NVIDIA H100 80GB HBM3") == (3, True)


def test_every_variable_takes_its_default_with_a_line_end():
    texts = {
        path: encode_json(value).decode().strip('"')
        for path, value in defaults(Settings())
        if has_variable(value)
    }
    environ = {variable_of(path): f"{text}\r\n" for path, text in texts.items() if text}
    assert load_settings(None, environ, {}) == Settings()


def test_a_services_link_and_a_lists_variable_stop_nothing(caplog):
    environ = {"WARPVANE_WEB_PORT": "tcp://10.0.0.1:80", "WARPVANE_PRICES_USD_PER_HOUR_H100": "2"}
    assert load_settings(None, environ, {}) == Settings()
    (warning,) = caplog.messages
    assert "H100 is ignored: prices.usd_per_hour can be set only in the settings file" in warning


def test_a_key_of_endless_parts_is_refused_before_it_is_parsed(load):
    with pytest.raises(UserError, match="nested too deeply"):
        load("a." * 400_000 + "a = 1")


def test_a_damaged_file_loads_or_gets_one_line_that_holds_no_secret(load):
    rng = random.Random(1)
    scraps = [*"[]{}=.,\"'#\n\\ -", "", "nan", "1e999", "[[", "true", "{}", "[]", "2026-02-30", "\0", "é"]
    parts = re.findall(r'"[^"]*"|\w+|\W', CLEAN + '[web]\noperator_token = "hunter2"\n')
    refusals = []
    for _ in range(400):
        damaged = list(parts)
        damaged[rng.randrange(len(parts))] = rng.choice(scraps)
        try:
            load("".join(damaged))
        except UserError as error:
            refusals.append(str(error))
    assert 200 < len(refusals) < 400
    assert not [each for each in refusals if "\n" in each or "hunter2" in each or "w.toml" not in each]


@pytest.mark.parametrize("secret", ["s3cr3t", " with spaces ", "two\r\n\r\nlines", "pässword"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secret_loses_only_the_blank_lines_around_it(secret, encoding, write):
    for saved in (secret, f"{secret}\n", f"\r\n{secret}\r\n \t\r\n\r\n"):
        assert read_secret("token_file", write(saved.encode(encoding), "secret")) == secret


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "must hold from 1"),
        (b"hunter2" * 10_000, "to 65,536 bytes"),
        ("hunter2".encode("utf-16-le"), "save it as UTF-8"),
        ("hunter2é".encode("cp1252"), "save it as UTF-8"),
    ],
    ids=range(4),
)
def test_an_unusable_secret_is_refused_unquoted(content, cause, write):
    with pytest.raises(UserError, match=cause) as refused:
        read_secret("token_file", write(content, "secret"))
    assert "hunter2" not in str(refused.value)
