"""The demo learns, repeats itself, and prints safely."""

import io
import re
import sys

import numpy as np
import pytest

import hotloop as hl
from hotloop.cli import demo
from hotloop.cli.corpus import Corpus
from hotloop.cli.transformer import Transformer


@pytest.fixture
def words():
    """Words spelled from only three letters, so that the previous byte says little and the ones before it say much."""
    chosen = np.random.default_rng(0).choice([b"abcacb ", b"bbaacc ", b"cabbca "], size=3000)
    text = np.frombuffer(b"".join(chosen), dtype=np.uint8)
    return Corpus("words", training=text[:-2000], held_out=text[-2000:])


def test_a_short_run_beats_the_bigram_model(words, capsys):
    demo.run(words, steps=100)
    loss, baseline = map(float, re.search(r"Held-out loss +([\d.]+) .*: ([\d.]+)", capsys.readouterr().out).groups())
    # Which word comes next can't be known, so a loss below that entropy would mean that the model sees the answer.
    assert 0.9 * np.log(3) / 7 < loss < 0.6 * baseline


def test_runs_are_seeded(words, capsys):
    reports = []
    for _ in range(2):
        with hl.mode("compile"):
            demo.run(words, steps=2)
        reports.append(re.sub(r"(Speed|Compiling) .*", "", capsys.readouterr().out))
    assert reports[0] == reports[1]


def test_generation_needs_one_plan(words):
    model = Transformer(demo.CONTEXT, width=16, depth=1, heads=2)
    with hl.mode("compile"):
        before = hl.stats().plans_built
        assert len(demo.generate(model, words.held_out, 20)) == 20
        assert hl.stats().plans_built - before == 1


@pytest.mark.parametrize(
    ("text", "encoding", "expected"),
    [
        ("a\x1b[2J\x07\x00\x9b\u202eb\r\n\tc", "utf-8", "a[2Jb\n\tc\n"),
        ("caf\xe9 \ufffd", "utf-8", "caf\xe9 \ufffd\n"),
        ("caf\xe9 \ufffd", "cp1252", "caf\xe9 ?\n"),
        ("caf\xe9 \ufffd", "ascii", "caf? ?\n"),
    ],
)
def test_text_is_printed_safely(text, encoding, expected, monkeypatch):
    written = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, encoding=encoding, newline="\n"))
    demo.show(text)
    assert written.getvalue().decode(encoding) == expected
