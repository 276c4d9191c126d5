"""The user's own YAML: read as people save it, and never silently outranked."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from meshmoe.trainer.compose import limits
from meshmoe.trainer.config.reference import PRESETS
from meshmoe.trainer.errors import UserError

SCHEME = "user"
# The groups whose files do not fill the section of their own name.
_SECTIONS = {"experiment": "_global_", "router": "model.moe.router"}


_SUFFIXES = ".yaml", ".yml", ".YAML", ".YML", ".Yaml", ".Yml"


def without_suffix(names: str) -> str:
    """Strip the suffix from a file's name, or from each of several between commas."""
    return re.sub(r"\.ya?ml(?=,|$)", "", names, flags=re.IGNORECASE)


def find(folder: str | Path, name: str) -> Path | None:
    files = (Path(folder, without_suffix(name) + suffix) for suffix in _SUFFIXES)
    return next((file for file in files if file.is_file()), None)


class UserSource(FileConfigSource):
    """Stock Hydra misses `.yml`, and a byte-order mark turns off its `# @package` line."""

    primary = ""  # the name that --config-name gave

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def is_config(self, config_path: str) -> bool:
        return find(self.path, config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return list(map(without_suffix, super().list(config_path, results_filter)))

    def load_config(self, config_path: str) -> ConfigResult:
        file = find(self.path, config_path)
        assert file is not None
        text, config = _read(file)
        if config_path == self.primary:
            config["defaults"] = _over_our_defaults(config.get("defaults") or [])
        # Hydra stops looking for the header at the first ordinary comment.
        header = [line for line in text.splitlines() if line.lstrip("# ").startswith("@package")]
        if not header and (section := _SECTIONS.get(config_path.partition("/")[0])):
            header = [f"# @package {section}"]
        return ConfigResult(
            config=config,
            path=self.full_path(),
            provider=self.provider,
            header=self._get_header_dict("\n".join(header)),
        )


def _over_our_defaults(defaults: Iterable[Any]) -> list[Any]:
    """A main file's defaults list, with ours first: anywhere later, they would undo its values."""
    files, choices = ["/config"], []
    for entry in defaults:
        key = next(iter(entry), "") if isinstance(entry, DictConfig) else None
        group = key and str(key).removeprefix("override ").strip("/")
        if group and ((PRESETS / group).is_dir() or group.startswith("hydra/")):
            choices.append({f"override /{group}": entry[key]})
        elif str(key).startswith("override "):
            choices.append(entry)
        elif entry not in ("config", "/config", "_self_"):
            files.append(entry)
    return [*files, *choices, "_self_"]


def _read(file: Path) -> tuple[str, DictConfig]:
    if file.stat().st_size > limits.MOST_FILE_BYTES:
        raise UserError(f"{file} is past the limit of {limits.MOST_FILE_BYTES:,} bytes.")
    raw = file.read_bytes()
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    try:
        limits.require_small_yaml(file, text)
        if not isinstance(yaml.safe_load(text), dict | None):
            raise UserError(f"{file} must hold `key: value` lines.")
        config: Any = OmegaConf.create(_with_times_as_text(text))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{file}, line {mark.line + 1}" if mark else str(file)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{where} is not valid YAML: {problem}.") from None
    return text, config


def _with_times_as_text(text: str) -> str:
    """YAML would take 1:30:00 for the number 5400."""
    for token in reversed([one for one in yaml.scan(text) if isinstance(one, yaml.ScalarToken)]):
        if token.plain and re.fullmatch(r"\d+(:\d+)+", token.value):
            text = f"{text[: token.start_mark.index]}'{token.value}'{text[token.end_mark.index :]}"
    return text


def refuse_hidden(folder: Path, used: list[str]) -> None:
    for name in used:
        if (theirs := find(folder, name)) and find(PRESETS, name):
            raise UserError(
                f"{theirs} would be ignored: meshmoe's own {name}.yaml has the same name and "
                "comes first. Rename your file, and choose it by its new name."
            )
