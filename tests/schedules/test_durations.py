import math
import random
from datetime import timedelta
from fractions import Fraction

import pytest

from lightning_lrsched.schedules import Span
from lightning_lrsched.schedules.clocks import BATCH, EPOCH, STEP, RunSize
from lightning_lrsched.schedules.durations import parse_duration

SPAN = Span(100, run=RunSize(batches_per_epoch=10, accumulation=((0, 4),)))


@pytest.mark.parametrize(
    ("written", "steps"),
    [
        *[(5, 5), (5.0, 5), ("5", 5), (1e3, 1000), ("1e3", 1000), ("1_000 steps", 1000), (0, 0), (0.0, 0), (1, 1)],
        *[("7%", 7), (0.07, 7), ("0.07", 7), (" 7 % ", 7), ("7\u00a0%", 7), ("100%", 100), ("0.5%", 1), (1e-5, 1)],
        *[("2 epochs", 6), ("2EP", 6), ("1 Epoch", 3), ("0.5 epochs", 2), ("8 batches", 2), ("20batches", 6)],
        *[("500 steps", 500), ("1 step", 1), ("2.5 steps", 3)],
    ],
)
def test_spellings(written, steps):
    assert SPAN.count(written) == steps


@pytest.mark.parametrize(
    ("written", "message"),
    [
        *[(1.0, "1 for one tick, or '100%'"), (2.5, "'2.5 epochs' or '2.5%'"), (-1, "negative"), ("-5%", "negative")],
        *[("5 epocs", "Did you mean 'epochs'"), ("1,000", "Cannot read"), (True, "Cannot read"), (None, "Cannot read")],
        *[(math.nan, "Cannot read"), (math.inf, "Cannot read"), ("1e999", "above")],
    ],
)
def test_bad_durations_say_what_to_write(written, message):
    with pytest.raises(ValueError, match=message):
        parse_duration(written)


@pytest.mark.parametrize(
    ("unit", "amount", "spellings"),
    [
        (
            "token",
            2e9,
            ["2B", "2b tokens", "2 B Tokens", "2e9 tokens", "2 billion tokens", "2bn", "2Btok", "2000M tokens"],
        ),
        ("token", 1.5e6, ["1.5M tokens", "1.5m tokens", "1,500,000 tokens", "1 500 000 tokens", "1500000tok"]),
        ("sample", 5e4, ["50_000 samples", "50k samples", "50K Examples", "50,000 samples", "50ksamples", "50000sp"]),
        ("tick", 2500, ["2.5k", "2.5 K"]),
        ("step", 5e6, ["5M steps", "5,000,000 steps"]),
        ("batch", 2, ["2ba", "2batches", "2 batch"]),
        ("time", 5400e6, ["90min", "90 mins", "1.5 h", "1.5 Hours", "5400 s", "5400s", timedelta(minutes=90)]),
        ("time", 5400e6, ["1h30m", "1 h 30 min", "1:30:00", "00:01:30:00", "0.0625 days", "5400000 ms"]),
    ],
)
def test_units_as_people_type_them(unit, amount, spellings):
    assert {parse_duration(written) for written in spellings} == {(amount, unit)}


@pytest.mark.parametrize(
    ("written", "readings"),
    [
        *[(text, "'5 min'.*'5e6 steps'.*'5M tokens'") for text in ("5m", "5M", "5 m")],
        ("80b", "'80 batches'.*'80B tokens'"),
        *[(text, "Cannot read") for text in ("1,5B tokens", "1,500 epochs", "1:30", "2 B B tokens")],
        ("2B tokns", "Did you mean 'tokens'"),
    ],
)
def test_what_is_ambiguous_shows_its_readings(written, readings):
    with pytest.raises(ValueError, match=readings):
        parse_duration(written)


def test_any_text_gives_a_value_or_a_clear_error():
    draw, values = random.Random(0), 0
    pieces = [
        *"0123456789" * 3,
        *".eE-+_%, \t\n\0/٣²",
        "steps",
        "ep",
        "batch",
        "k",
        "B",
        "m",
        "h",
        ":",
        "tokens",
        "inf",
        "nan",
        "9" * 5000,
        "e99999999",
    ]
    for _ in range(20_000):
        try:
            amount, unit = parse_duration("".join(draw.choices(pieces, k=draw.randint(0, 5))), "warmup")
        except ValueError as error:
            assert "warmup" in str(error)
        else:
            values += 1
            assert amount >= 0 and unit in ("tick", "step", "batch", "epoch", "share", "token", "time")
    assert values > 1000


def test_conversions_follow_changing_accumulation():
    run = RunSize(batches_per_epoch=10, max_epochs=4, accumulation=((0, 4), (1, 2), (3, 1)))
    assert [STEP.ticks(epochs, EPOCH, run) for epochs in range(6)] == [0, 3, 8, 13, 23, 33]
    assert [BATCH.ticks(steps, STEP, run) for steps in (1, 3, 4, 14)] == [4, 10, 12, 31]
    assert EPOCH.convert(Fraction(18), STEP, run) == Fraction(7, 2)
    assert [clock.length(run) for clock in (STEP, BATCH, EPOCH)] == [23, 40, 4]
