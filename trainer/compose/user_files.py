"""The Hydra config source for the user's `--config-dir`.

It is more forgiving than Hydra's file source. It finds `.yml` files, reads UTF-16 and byte-order
marks, supplies a missing `# @package` line, and puts the packaged defaults under a main config.
"""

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
_SUFFIXES = ".yaml", ".yml", ".YAML", ".YML", ".Yaml", ".Yml"
# Hydra's `@package` for the groups whose files do not fill the section that has the group's name.
_PACKAGES = {"experiment": "_global_", "router": "model.moe.router"}


class UserSource(FileConfigSource):
    """Loads the configs in a folder that is on Hydra's search path as `user://FOLDER`."""

    primary = ""  # the main config's name. Hydra constructs sources, so this is set on the class.

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def is_config(self, config_path: str) -> bool:
        return _find(self.path, config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return list(map(without_suffix, super().list(config_path, results_filter)))

    def load_config(self, config_path: str) -> ConfigResult:
        file = _find(self.path, config_path)
        assert file is not None
        text, config = _read(file)
        if config_path == self.primary:
            config["defaults"] = _with_packaged_defaults(config.get("defaults") or [])
        # Hydra itself would stop looking for the header at the first ordinary comment.
        header = [line for line in text.splitlines() if line.lstrip("# ").startswith("@package")]
        group = config_path.partition("/")[0]
        if not header and group in _PACKAGES:
            header = [f"# @package {_PACKAGES[group]}"]
        return ConfigResult(
            config=config,
            path=self.full_path(),
            provider=self.provider,
            header=self._get_header_dict("\n".join(header)),
        )


def without_suffix(names: str) -> str:
    """Strip the YAML suffix from a name, or from each of several comma-separated names."""
    return re.sub(r"\.ya?ml(?=,|$)", "", names, flags=re.IGNORECASE)


def refuse_shadowed(folder: Path, used: Iterable[str]) -> None:
    """Refuse a user's file that Hydra would ignore for a packaged config of the same name."""
    for name in used:
        user_file = _find(folder, name)
        if user_file and _find(PRESETS, name):
            raise UserError(
                f"{user_file} would be ignored: meshmoe's packaged {name}.yaml has the same name "
                "and comes first. Rename your file, and choose it by its new name."
            )


def _find(folder: str | Path, name: str) -> Path | None:
    files = (Path(folder, without_suffix(name) + suffix) for suffix in _SUFFIXES)
    return next((file for file in files if file.is_file()), None)


def _with_packaged_defaults(defaults: Iterable[Any]) -> list[Any]:
    """Return a main config's defaults list, with the packaged config first and `_self_` last.

    In any other order, the packaged defaults would overwrite the file's values.
    """
    includes, overrides = ["/config"], []
    for entry in defaults:
        key = str(next(iter(entry), "")) if isinstance(entry, DictConfig) else ""
        group = key.removeprefix("override ").strip("/")
        if group and ((PRESETS / group).is_dir() or group.startswith("hydra/")):
            overrides.append({f"override /{group}": entry[key]})  # /config has chosen one already
        elif key.startswith("override "):
            overrides.append(entry)
        elif entry not in ("config", "/config", "_self_"):
            includes.append(entry)
    return [*includes, *overrides, "_self_"]


def _read(file: Path) -> tuple[str, DictConfig]:
    """Return a YAML file's text and its content."""
    if file.stat().st_size > limits.MAX_FILE_BYTES:
        raise UserError(f"{file} is past the limit of {limits.MAX_FILE_BYTES:,} bytes.")
    raw = file.read_bytes()
    try:
        # PyYAML's reader detects the encoding. The text is needed too, for its `@package` comment.
        text = raw.decode(yaml.reader.Reader(raw).encoding).removeprefix("\ufeff")
        limits.require_small_yaml(file, text)
        if not isinstance(yaml.safe_load(text), dict | None):
            raise UserError(f"{file} must hold `key: value` lines.")
        config: Any = OmegaConf.create(_quote_times(text))
    except yaml.reader.ReaderError as error:
        raise UserError(f"{file} is not UTF-8 text: {error.reason}. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{file}, line {mark.line + 1}" if mark else str(file)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{where} is not valid YAML: {problem}.") from None
    return text, config


def _quote_times(text: str) -> str:
    """Quote values such as 1:30:00, which YAML 1.1 would read as the base-60 number 5400."""
    scalars = [token for token in yaml.scan(text) if isinstance(token, yaml.ScalarToken)]
    for token in reversed(scalars):  # from the end, so that the earlier offsets stay valid
        if token.plain and re.fullmatch(r"\d+(:\d+)+", token.value):
            assert token.start_mark and token.end_mark  # the scanner always sets them
            text = f"{text[: token.start_mark.index]}'{token.value}'{text[token.end_mark.index :]}"
    return text
