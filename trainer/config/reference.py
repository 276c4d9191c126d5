"""Generates docs/config.md from the config dataclasses and the packaged presets."""

import ast
import dataclasses
import inspect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import describe, field_types, resume_rules
from meshmoe.trainer.config.slurm import PREFIX, SlurmConfig

PRESETS = Path(__file__).resolve().parents[2] / "conf"

_HEADER = """\
# Config reference

<!-- Generated from the dataclasses by `make docs`. Edit those, not this page. -->

`group=preset` chooses a preset and `section.key=value` sets a key.
[Configuring a run](configuring.md) covers custom YAML files and module patterns.
[A resumed run](checkpoints.md#resuming) may change the keys that are free or reported."""


def _field_docs(cls: type) -> dict[str, str]:
    """Return the string under each field. Python discards those, so read them from the source."""
    body = ast.parse(inspect.getsource(cls)).body[0].body  # type: ignore[attr-defined]
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(doc.value).split())
        for field, doc in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr)
    }


def _presets(group: str) -> Iterator[str]:
    """Yield a table of a group's presets, each described by its file's first comment."""
    files = sorted((PRESETS / group).glob("*.yaml")) if group else []
    if files:
        yield from ("| preset | what it is |", "|---|---|")
        for file in files:
            lines = file.read_text(encoding="utf-8").splitlines()
            comment = next(line for line in lines if line.startswith("# ") and "@" not in line)
            yield f"| `{group}={file.stem}` | {comment[2:]} |"
        yield ""


def _section(config: Any, name: str) -> Iterator[str]:
    """Yield the lines for one section, followed by those of its nested sections."""
    cls, prefix = type(config), f"{name}." if name else ""
    yield from ("", f"## {name or 'Top level'}", "", inspect.getdoc(cls) or "", "")
    yield from _presets(name.rpartition(".")[2] or "experiment")
    yield from ("| key | default | takes | on resume | meaning |", "|---|---|---|---|---|")
    docs, nested = _field_docs(cls), []
    for key, hint in field_types(cls).items():
        value = getattr(config, key)
        if dataclasses.is_dataclass(hint):
            nested.append(_section(value, prefix + key))
        else:
            default = value if isinstance(value, str) else json.dumps(value)
            rule = resume_rules().get(prefix + key, "free")  # launcher keys have no rule
            yield f"| `{prefix}{key}` | `{default}` | {describe(hint)} | {rule} | {docs[key]} |"
    yield from itertools.chain(*nested)


def render() -> str:
    """Return the text of docs/config.md."""
    return "\n".join([_HEADER, *_section(RunConfig(), ""), *_section(SlurmConfig(), PREFIX[:-1])])


if __name__ == "__main__":
    print(render())
