"""Records which file or override set each key of a config.

Hydra's merged config does not tell a default from a value that the user chose. meshmoe needs to
know, because it fills in only the keys that were left open, and because it refuses a preset whose
values a recipe would silently replace.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.config.schema import flatten, key_types
from meshmoe.trainer.errors import UserError

# The presets that conf/config.yaml selects. They are explicit only if the command line names them.
_DEFAULT_PRESETS = {
    "model": "tiny",
    "data": "stdlib",
    "lora": "none",
    "objective": "lm",
    "optimizer": "adamw",
    "schedule": "cosine",
    "parallel": "fsdp",
    "ep_plan": "alltoall",
    "recompute_plan": "none",
    "vision_plan": "hetero_parallel",
}


@dataclass(frozen=True)
class ConfigFile:
    """One YAML file of a composition."""

    name: str  # such as "model/tiny"
    parent: str | None  # the file whose defaults list includes this one
    values: dict[str, Any]  # by dotted key


@dataclass(frozen=True)
class Provenance:
    """The sources of a composed config."""

    files: Sequence[ConfigFile]  # in merge order: later files win
    command_line: Mapping[str, str]  # each override's text, by its key or group

    def explicit_files(self) -> list[ConfigFile]:
        """Return the files that the user chose, without the schema and the default presets."""
        implicit = {"schema"}
        for group, preset in _DEFAULT_PRESETS.items():
            if group not in self.command_line:
                implicit.add(f"{group}/{preset}")
        return [file for file in self.files if file.name not in implicit]

    def with_explicit(self, keys: Iterable[str]) -> "Provenance":
        """Return the provenance in which these keys count as typed on the command line."""
        return Provenance(self.files, dict.fromkeys(keys, "") | dict(self.command_line))

    def explicit_keys(self) -> set[str]:
        """Return the dotted keys that the user set, in a chosen file or on the command line."""
        keys = {key for file in self.explicit_files() for key in file.values}
        for key, text in self.command_line.items():
            if "." not in key and key not in key_types():  # a group, whose file is counted above
                continue
            if text.startswith("{"):  # `model.rope={theta:5}` sets only the keys that it names
                mapping: Any = OverridesParser.create().parse_override(f"key={text}").value()
                keys |= {name for name, _ in flatten(mapping, key)}
            else:
                keys.add(key)
        return keys

    def refuse_overridden_presets(self) -> None:
        """Refuse a preset chosen on the command line if a later file changes one of its values."""
        winners = {key: file for file in self.files for key in file.values}
        for group, choice in self.command_line.items():
            for key, value in self._preset_values(f"{group}/{choice}").items():
                winner = winners[key]
                if winner.values[key] != value and not self._is_deliberate(key, winner):
                    raise UserError(
                        f"{group}={choice} would be overridden: it sets {key} to {value}, and "
                        f"{winner.name}.yaml then sets it to {winner.values[key]}.\n"
                        f"Add {key}=VALUE to say which you mean, or take the key out of that file."
                    )

    def _preset_values(self, preset: str) -> dict[str, Any]:
        """Return the merged values of a preset and of the files that it includes."""
        parents = {file.name: file.parent for file in self.files}

        def belongs(name: str | None) -> bool:
            return name is not None and (name == preset or belongs(parents.get(name)))

        values: dict[str, Any] = {}
        for file in self.files:
            if belongs(file.name):
                values |= file.values
        return values

    def _is_deliberate(self, key: str, winner: ConfigFile) -> bool:
        """Return whether the command line itself decides a key on which two files disagree."""
        # A preset for a subsection is meant to win, as `router=` does over `model=`.
        group = winner.name.rpartition("/")[0]
        if group in self.command_line and f".{group}." in f".{key}.":
            return True
        return is_within(key, (name for name in self.command_line if "." in name or name == key))
