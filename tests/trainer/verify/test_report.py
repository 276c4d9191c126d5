"""A report passes only on evidence."""

import math

import pytest

from meshmoe.trainer.verify.report import Finding, Report

GRADIENT = Finding("gradient", 1, 1e-7, 1e-4, "head.weight")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("findings", [[], [Finding("starting weights", 0, 0.0, 1e-4, "embed")]])
def test_a_report_that_compared_no_gradients_fails_and_says_so(findings, precision):
    report = Report(findings, precision)
    assert not report.passed
    assert report.lines()[-1].startswith("FAILED: no gradients were compared")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("difference", "bound"),
    [(math.nan, 1.0), (math.inf, math.inf), (1.0, math.inf), (0.0, math.nan), (1e-9, 0.0)],
)
def test_a_non_finite_finding_or_a_missed_exact_match_fails(difference, bound, precision):
    report = Report([GRADIENT, Finding("loss", 1, difference, bound)], precision)
    assert not report.passed
    assert "DIFFERS" in report.table()[2]
    assert report.verdict().startswith("FAILED")


def test_the_table_shows_the_worst_finding_of_each_quantity():
    worse = Finding("gradient", 2, 5e-5, 1e-4, "embed.weight")
    report = Report([Finding("router bias", 1, 0.0, 0.0), GRADIENT, worse])
    assert [" ".join(line.split()) for line in report.lines()] == [
        "worst of step difference bound",
        "router bias 1 0.0e+00 0.0e+00 ok",
        "gradient 2 5.0e-05 1.0e-04 ok embed.weight",
        "",
        "worst parameter: embed.weight (gradient, 0.5 of its bound)",
        "PASSED: this layout learns what one process learns.",
    ]
