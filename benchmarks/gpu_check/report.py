"""Writes the check's report in Markdown: a table of the parts, and what each printed."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu_check.runner import Result

_MAX_LINES, _MAX_ERROR_LINES = 300, 40


class Report:
    """The report's file. It is rewritten after each part, so a killed check leaves its findings."""

    def __init__(self, path: Path) -> None:
        self._path, self._verdict = path, "not finished"
        self._remarks: list[str] = []
        self._results: list[Result] = []

    def say(self, *lines: str) -> None:
        """Print remarks about the machine, and add them to the report."""
        for line in lines:
            print(line, flush=True)
        self._remarks += lines
        self._write()

    def add(self, result: Result) -> None:
        """Print a part's result, and add it to the report."""
        line = f"{result.name:<22}{result.outcome:<10}{result.seconds:>4.0f} s  {result.summary}"
        print(line, flush=True)
        self._results.append(result)
        self._write()

    def finish(self) -> bool:
        """Write the verdict, and return whether every part passed."""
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
        for result in self._results:
            summary = result.summary.replace("|", "\\|")
            yield f"| {result.name} | {result.outcome} | {result.seconds:.0f} | {summary} |"
        for result in self._results:
            if result.output or result.errors:
                yield from ("", f"## {result.name}")
                yield from _block(result.output, _MAX_LINES, f"{result.name}.out")
                yield from _block(result.errors, _MAX_ERROR_LINES, f"{result.name}.err")


def _block(text: str, limit: int, file: str) -> list[str]:
    lines = text.splitlines()
    notice = [f"[{len(lines) - limit} earlier lines are in {file}]"] if len(lines) > limit else []
    return ["", "````", *notice, *lines[-limit:], "````"] if lines else []
