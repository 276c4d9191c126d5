"""The report: a table of the parts, and what each printed."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu_check.runner import Result

_MOST_LINES, _MOST_ERROR_LINES = 300, 40


class Report:
    """It is rewritten after each part, so a check that is killed leaves what it had found."""

    def __init__(self, path: Path) -> None:
        self._path, self._verdict = path, "not finished"
        self._remarks: list[str] = []
        self._results: list[Result] = []

    def say(self, *lines: str) -> None:
        for line in lines:
            print(line, flush=True)
        self._remarks += lines
        self._write()

    def add(self, result: Result) -> None:
        line = f"{result.name:<22}{result.outcome:<10}{result.seconds:>4.0f} s  {result.summary}"
        print(line, flush=True)
        self._results.append(result)
        self._write()

    def finish(self) -> bool:
        """Return whether every part passed."""
        failed = [result.name for result in self._results if result.outcome != "passed"]
        self._verdict = f"{', '.join(failed)} did not pass" if failed else "every part passed"
        self._write()
        print(f"gpu-check: {self._verdict}. The report is {self._path}", flush=True)
        return not failed

    def _write(self) -> None:
        self._path.write_text("\n".join(self._lines()) + "\n", encoding="utf-8")

    def _lines(self) -> Iterator[str]:
        yield from (f"# gpu-check: {self._verdict}", "")
        yield from (f"- {remark}" for remark in self._remarks)
        yield from ("", "| part | outcome | seconds | summary |", "|---|---|---|---|")
        for one in self._results:
            summary = one.summary.replace("|", "\\|")
            yield f"| {one.name} | {one.outcome} | {one.seconds:.0f} | {summary} |"
        for one in self._results:
            if one.output or one.errors:
                yield from ("", f"## {one.name}")
                yield from _block(one.output, _MOST_LINES, f"{one.name}.out")
                yield from _block(one.errors, _MOST_ERROR_LINES, f"{one.name}.err")


def _block(text: str, most: int, file: str) -> list[str]:
    lines = text.splitlines()
    cut = [f"[{len(lines) - most} earlier lines are in {file}]"] if len(lines) > most else []
    return ["", "````", *cut, *lines[-most:], "````"] if lines else []
