"""`meshmoe report`, seen in Chromium."""

import shutil
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.report_size import SPIKE, SPIKE_STEP, write_runs
from meshmoe.trainer.cli.main import main
from tests.helpers import SMALL, column, read_metrics, shell, small_run

HOSTILE = "<img src=x onerror=alert(1)><b>b &amp; %{x} <a href='x'>a $x$"
QUIET = "--disable-background-networking", "--disable-component-update", "--disable-quic"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "these tests need chromium on the path"
    with sync_playwright() as playwright:
        no_names = "--host-resolver-rules=MAP * ~NOTFOUND"
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, no_names])


@pytest.fixture
def opened(browser):
    """Open a file with no network, and fail on any error, dialog or further request."""
    page, events = browser.new_context(offline=True).new_page(), []

    def on_dialog(dialog):
        events.append(dialog)
        dialog.dismiss()

    def on_console(message):
        if message.type == "error":
            events.append(message.text)

    def on_request(request):
        if not (request.url.endswith(".html") or request.url.startswith("data:")):
            events.append(request)

    def open_file(file):
        page.goto(Path(file).absolute().as_uri())
        return page

    page.on("pageerror", events.append)
    page.on("dialog", on_dialog)
    page.on("console", on_console)
    page.on("request", on_request)
    yield open_file
    assert not events


def drawn(page, plot):
    """Return the points that Plotly has decoded, by run."""
    script = "plot => plot._fullData.map(one => [one.meta, [...one.x], [...one.y]])"
    return {run: (x, y) for run, x, y in page.eval_on_selector(f"#{plot}", script)}


def cells(page, table):
    return [row.split("\t") for row in page.locator(f"#{table} tr").all_inner_texts()]


def test_a_sweep_is_drawn_best_first_with_its_names_as_text(opened):
    sweep = "-m", "eval.every=1", "optimizer.lr=1e-4,1e-2", "run_dir=sweep"
    assert main(["train", *SMALL, *sweep]) == 0
    small_run("run_dir=other parallel=ep2_fsdp")
    config = Path("other/config.yaml")
    tag = "</script><script>alert(2)</script>"
    config.write_text(config.read_text().replace("name: null", f"name: {tag}"))
    Path("other").rename(HOSTILE)
    assert main(["report", "sweep", HOSTILE, "--out", "page.html"]) == 0

    page = opened("page.html")
    names = ["sweep/optimizer.lr=0.01", "sweep/optimizer.lr=0.0001", HOSTILE]
    assert [row[0].strip() for row in cells(page, "runs")[1:]] == names
    for key in ("loss", "eval_loss", "grad_norm", "tokens_per_second"):
        steps, values = drawn(page, key)[0]
        assert steps == [1, 2, 3]
        assert values == pytest.approx(column(read_metrics(names[0]), key))
        runs_with_key = 2 if key == "eval_loss" else 3
        assert page.locator(f"#{key} path.js-line").count() == runs_with_key
    header, *rows = cells(page, "settings")
    settings = dict(zip(header, zip(*rows, strict=True), strict=True))
    assert settings["optimizer.lr"] == ("0.01", "0.0001", "0.003")
    assert settings["logger.name"][2] == tag and "seed" not in settings
    assert "along expert | 0 1 |" in page.locator("pre").nth(2).inner_text()
    load = page.eval_on_selector("#load-0", "plot => plot._fullData[0].z.map(row => [...row])")
    counts = read_metrics(names[0])[-1]["expert_load"]
    assert load[1] == pytest.approx([12 * count / sum(counts[1]) for count in counts[1]])
    assert page.locator("[id^=load-] image").count() == 3
    assert page.locator("[id^=ranks-] image").count() == 1  # only one run has an expert axis

    page.locator("#all").uncheck()
    page.locator("input.run").nth(2).check()
    assert page.locator("#loss path.js-line").count() == 1
    page.locator("#loss path.point").nth(1).hover(force=True)
    assert HOSTILE in page.locator("#loss .hovertext").text_content()


def test_twenty_long_runs_are_quick_and_small_and_keep_their_spikes(opened):
    small_run("run_dir=model")
    write_runs(Path("sweep"), Path("model"), 20, 100_000)
    started = time.monotonic()
    result = shell(sys.executable, "-m", "meshmoe", "report", "sweep", "--out", "page.html")
    seconds = time.monotonic() - started
    shutil.rmtree("sweep")
    assert result.stderr == "warning: seed=19: metrics.jsonl has 1 line cut off or unreadable\n"
    assert seconds < 15 and Path("page.html").stat().st_size < 10e6
    curves = drawn(opened("page.html"), "loss")
    assert [values[steps.index(SPIKE_STEP)] for steps, values in curves.values()] == [SPIKE] * 20
    assert sorted(steps[-1] for steps, _ in curves.values()) == [99_999] + [100_000] * 19
