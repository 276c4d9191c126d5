"""Patterns that select modules by name."""

import pytest

from meshmoe.trainer.config.patterns import select, summarise
from meshmoe.trainer.errors import UserError

NAMES = ["embed", "layers", *(f"layers.{n}{end}" for n in (0, 1, 2, 10) for end in ("", ".moe"))]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("layers.{*}", ["layers.0", "layers.1", "layers.2", "layers.10"]),
        ("layers.{2-10}.moe", ["layers.2.moe", "layers.10.moe"]),
        ("layers.{0-1}", ["layers.0", "layers.1"]),
        ("layers.?", ["layers.0", "layers.1", "layers.2"]),
        ("*0.moe", ["layers.0.moe", "layers.10.moe"]),
        ("layers", ["layers"]),
    ],
)
def test_a_pattern_matches_full_names(pattern, expected):
    assert select("key", [pattern], NAMES) == expected


@pytest.mark.parametrize("pattern", ["moe", "layers.{3-9}", "layers.{2-1}", "embe.", "layers.(0)"])
def test_each_pattern_must_match(pattern):
    with pytest.raises(UserError, match=r"key: the pattern .* matches no module(.|\n)*layers"):
        select("key", ["embed", pattern], NAMES)


def test_a_summary_selects_the_same_names():
    assert "layers.{0-2}.moe" in summarise(NAMES)
    assert select("key", summarise(NAMES), NAMES) == NAMES
