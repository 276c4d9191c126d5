"""The Hydra application: parses a command line, and composes the config that it describes.

    config = App("train", ["model=bench", "optimizer.lr=1e-3"]).config()

It drives Hydra's internal `Hydra` object, as the `hydra.main` decorator does. The decorator itself
does not fit: it reads `sys.argv`, prints errors in its own way, and cannot read the user's folder
through a custom config source.
"""

import argparse
import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from meshmoe.trainer.arguments import Parser, path_string
from meshmoe.trainer.compose import launchers, limits, resolve, user_files
from meshmoe.trainer.compose.overrides import normalise
from meshmoe.trainer.compose.provenance import ConfigFile, Provenance
from meshmoe.trainer.config.patterns import is_within
from meshmoe.trainer.config.reference import PRESETS
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import by_key, flatten, set_keys, to_plain
from meshmoe.trainer.config.slurm import SlurmConfig
from meshmoe.trainer.errors import UserError, listed

# Advice to add to those of Hydra's errors that match a pattern.
_HINTS = {
    r"Interpolation key '[A-Z_]+\w*'": (
        "For a variable, write $NAME in a setup line, and ${oc.env:NAME} elsewhere."
    ),
    "BasicSweeper does not support": "To search a range, add hydra/sweeper=optuna_tpe.",
}


class App:
    """One command line of `train`, `verify`, `eval`, `plan` or `doctor`.

    A command that `launches` jobs also accepts `-m` and `hydra/launcher`. `fallbacks` takes the
    keys that the user has set, and returns values that the command gives to others.
    """

    def __init__(
        self,
        command: str,
        argv: Sequence[str],
        *,
        launches: bool = False,
        fallbacks: Callable[[Collection[str]], dict[str, Any]] | None = None,
    ) -> None:
        self._command, self._fallbacks = command, fallbacks
        self.parser = _parser(command, launches)
        self.args = args = self.parser.parse_intermixed_args(list(argv))
        self._config_name = user_files.without_suffix(args.config_name)
        self._user_folder = _user_folder(args.config_dir)
        self._hydra = _start_hydra(command, self._config_name, self._user_folder)
        self._loader = self._hydra.config_loader
        folders = sorted(path.name for path in PRESETS.iterdir() if path.is_dir())
        self._groups = [group for group in folders if group[0] != "_" and group != "hydra"]
        launchers.check_hydra_overrides(args.overrides, launches=launches, sweeps=args.multirun)
        self.overrides = [normalise(o, self._groups, sweep=args.multirun) for o in args.overrides]
        self._composed: DictConfig | None = None

    def config(self) -> RunConfig:
        """Return the validated config of the run."""
        return self.job_config(self.composed())

    def slurm_config(self) -> SlurmConfig | None:
        """Return the SLURM launcher's settings, or None if the command runs on this machine."""
        return self.job_slurm_config(self.composed())

    def defines_sweep(self) -> bool:
        """Return whether a recipe lists values to sweep, which needs `-m`."""
        return bool(self.composed().hydra.sweeper.get("params"))

    def presets(self) -> dict[str, list[str]]:
        """Return the names of each group's presets, including the user's."""
        return {group: self._loader.get_group_options(group) for group in self._groups}

    def show_hydra_report(self) -> None:
        """Have Hydra print its answer to `--cfg hydra`, `--cfg all` or `--info`."""
        args, name = self.args, self._config_name
        with self.translating_errors():
            if args.cfg:
                self._hydra.show_cfg(name, self.overrides, args.cfg, args.package, args.resolve)
            else:
                self._hydra.show_info(args.info, name, self.overrides)

    # The methods below are for this package, as they take or return Hydra's `DictConfig`.

    def composed(self) -> DictConfig:
        """Return Hydra's merged config. With `-m`, the swept overrides are not in it."""
        if self._composed is None:
            mode = RunMode.MULTIRUN if self.args.multirun else RunMode.RUN
            with self.translating_errors():
                self._composed = self._hydra.compose_config(self._config_name, self.overrides, mode)
                unresolved: Any = OmegaConf.to_container(self._composed)
                limits.require_few_interpolations(unresolved)
        return self._composed

    def multirun(self, task: Callable[[Any], Any], *extra_overrides: str) -> None:
        """Run Hydra's sweeper, whose launcher calls `task` with each batch of composed configs."""
        overrides = [*self.overrides, *extra_overrides, "hydra.mode=MULTIRUN"]
        with self.translating_errors():
            self._hydra.multirun(self._config_name, task, overrides, with_log_configuration=False)

    def job_config(
        self, composed: DictConfig, job_dir: str | None = None, reset: Collection[str] = ()
    ) -> RunConfig:
        """Resolve and validate one composed config.

        A sweep passes the job's folder as `job_dir`, and keys to `reset` to their defaults.
        """
        planning = self._command == "plan"
        with self.translating_errors():
            HydraConfig.instance().set_config(composed)  # for ${hydra:...} interpolations
            sections = [str(key) for key in composed if key != "hydra"]
            without_hydra = OmegaConf.masked_copy(composed, sections)
            values: Any = OmegaConf.to_container(without_hydra, resolve=True, throw_on_missing=True)
            set_keys(values, by_key(to_plain(RunConfig()), reset))
            needed = planning or job_dir is not None or resolve.needs_provenance(values)
            provenance = self._provenance(composed, needs_files=needed or bool(self._fallbacks))
        if self._fallbacks is not None:
            explicit = provenance.explicit_keys()
            given = {
                k: v for k, v in self._fallbacks(explicit).items() if not is_within(k, explicit)
            }
            set_keys(values, given)
            provenance = provenance.with_explicit(given)
        model_preset = composed.hydra.runtime.choices.get("model")
        if model_preset == "pretrained" and not any(by_key(values, ["model.path"]).values()):
            raise UserError("model=pretrained needs model.path: a Hugging Face name or folder.")
        will_run = not (planning or self.args.help or self.args.cfg)
        return resolve.resolve_config(
            values, provenance, will_run=will_run, planning=planning, job_dir=job_dir
        )

    def job_slurm_config(self, composed: DictConfig) -> SlurmConfig | None:
        """Return the SLURM settings in one composed config, or None if it runs locally."""
        with self.translating_errors():
            return launchers.slurm_config(composed, self.overrides)

    def _provenance(self, composed: DictConfig, *, needs_files: bool) -> Provenance:
        """Find out what set each key, and refuse a choice that Hydra would silently ignore."""
        overrides: Any = OmegaConf.to_container(composed.hydra.overrides.task)
        pairs = (override.partition("=") for override in overrides)
        command_line = {key.lstrip("+"): value for key, _, value in pairs}
        # Reading the files a second time is slow. Among the packaged presets, only models and
        # recipes set keys of other groups, so without those there is no conflict to find.
        may_conflict = (
            self._user_folder is not None
            or self._config_name != "config"
            or composed.hydra.searchpath
            or command_line.keys() & {"experiment", "model"}
        )
        if not (needs_files or may_conflict):
            return Provenance([], command_line)
        provenance = Provenance(list(self._config_files(overrides)), command_line)
        if self._user_folder is not None:
            user_files.refuse_shadowed(self._user_folder, [file.name for file in provenance.files])
        provenance.refuse_overridden_presets()
        return provenance

    def _config_files(self, overrides: list[str]) -> Iterator[ConfigFile]:
        """Yield the files of the composition, in the order in which Hydra merges them."""
        composition = self._loader.compute_defaults_list(self._config_name, overrides, RunMode.RUN)
        for default in composition.defaults:
            name = default.config_path or ""
            if name.startswith("hydra/"):
                continue
            source = next(s for s in self._loader.get_sources() if s.is_config(name))
            content = OmegaConf.to_container(source.load_config(name).config)
            assert isinstance(content, dict)
            content.pop("defaults", None)
            yield ConfigFile(name, default.parent, dict(flatten(content, default.package or "")))

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turn Hydra's and OmegaConf's exceptions into short `UserError`s."""
        try:
            yield
        except MissingConfigException as error:
            raise UserError(self._describe_missing(error.missing_cfg_file or "")) from None
        except RecursionError:
            raise UserError("The config's files or interpolations are nested too deeply.") from None
        except OverrideParseException as error:
            raise UserError(
                f"Cannot read the override {error.override.lstrip('+')}: check its brackets, "
                "and put quotes round text with special characters."
            ) from None
        except (HydraException, OmegaConfBaseException) as error:
            lines = f"{error}\n{error.__cause__ or ''}".strip().splitlines()
            lines = [line for line in lines if line.strip() and "object_type" not in line]
            hints = [hint for pattern, hint in _HINTS.items() if re.search(pattern, str(error))]
            # The ++ prefixes are from `normalise`, and not from the user.
            raise UserError("\n".join([*lines[:4], *hints]).replace("++", "")) from None

    def _describe_missing(self, config_path: str) -> str:
        group, _, name = config_path.rpartition("/")
        if config_path == "hydra/sweeper/optuna":
            return (
                "The Optuna sweeper is not installed: pip install hydra-optuna-sweeper, or "
                "install meshmoe with its extra, `optuna`."
            )
        if group in (*self._groups, "hydra/launcher", "hydra/sweeper"):
            options = listed(self._loader.get_group_options(group))
            return f"Unknown preset {group}={name}. Choose from: {options}."
        return (
            f"No config named '{config_path}' was found. "
            "Use --config-dir to name the folder that holds your configs."
        )


def _parser(command: str, launches: bool) -> Parser:
    """Return a parser for those of Hydra's flags that meshmoe supports."""
    parser = Parser(prog=f"meshmoe {command}", add_help=False, allow_abbrev=False)
    parser.usage = "%(prog)s [group=preset] [section.key=value] [flags]"
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    add("--help", "-h", action="store_true", help="show this, and the config")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="show the config, and do not run")
    add("--package", "-p", metavar="SECTION", help="with --cfg, show only this section")
    add("--resolve", action="store_true", help="with --cfg hydra or all, fill in interpolations")
    add("--config-dir", "-cd", type=path_string, metavar="DIR", help="your presets and recipes")
    add("--config-name", "-cn", metavar="NAME", default="config", help="a recipe in that folder")
    add(
        "--info",
        "-i",
        nargs="?",
        const="all",
        metavar="TOPIC",
        help="show Hydra's debugging report",
        choices=["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"],
    )
    parser.set_defaults(multirun=False)
    if launches:
        add("--multirun", "-m", action="store_true", help="run once for each value in key=a,b,c")
    return parser


def _user_folder(config_dir: str | None) -> Path | None:
    """Return the folder that `--config-dir` names, unless that is the packaged one."""
    if config_dir is None:
        return None
    folder = Path(config_dir).expanduser().resolve()
    if not folder.is_dir():
        raise UserError(f"--config-dir: {folder} is not a folder.")
    return None if folder.samefile(PRESETS) else folder


def _start_hydra(command: str, config_name: str, user_folder: Path | None) -> Hydra:
    """Return a Hydra that searches the packaged presets, and then the user's folder."""
    version.setbase("1.3")
    # The schema is plain data, so that meshmoe validates the types and words the errors.
    ConfigStore.instance().store(name="schema", node=to_plain(RunConfig()))
    Plugins.instance().register(user_files.UserSource)
    launchers.register()
    user_files.UserSource.primary = config_name
    search_path = create_config_search_path(f"file://{PRESETS}")
    if user_folder is not None:
        url = f"{user_files.SCHEME}://{user_folder}"
        search_path.prepend("command-line", url, anchor=SearchPathQuery(provider="schema"))
    GlobalHydra.instance().clear()
    return Hydra.create_main_hydra2(task_name=command, config_search_path=search_path)
