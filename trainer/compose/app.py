"""The Hydra application: flags, help, one config or a sweep of them.

It drives Hydra's `Hydra` object, as `hydra.main` does. That decorator prints its own errors, reads
`sys.argv`, and cannot search a folder of the user's through a source of ours.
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

from meshmoe.trainer.cli.arguments import Parser, local
from meshmoe.trainer.compose import conflicts, defaults, launchers, limits, loaded, pins, user_files
from meshmoe.trainer.compose.overrides import normalise
from meshmoe.trainer.config.reference import PRESETS
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.config.schema import by_key, flatten, parse, set_keys, to_plain, to_yaml
from meshmoe.trainer.config.slurm import SlurmConfig
from meshmoe.trainer.errors import UserError, listed

_HINTS = {
    r"Interpolation key '[A-Z_]+\w*'": (
        "For a variable, write $NAME in a set-up line, else ${oc.env:NAME}."
    ),
    "BasicSweeper does not support": "To search a range, add hydra/sweeper=optuna_tpe.",
}


def _parser(command: str, trains: bool) -> Parser:
    parser = Parser(prog=f"meshmoe {command}", add_help=False, allow_abbrev=False)
    parser.usage = "%(prog)s [group=preset] [section.key=value] [flags]"
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    add("--help", "-h", action="store_true", help="show this, and the config")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="show the config, and do not run")
    add("--package", "-p", metavar="SECTION", help="with --cfg, show only this section")
    add("--resolve", action="store_true", help="with --cfg hydra or all, fill in interpolations")
    add(
        "--config-dir",
        "-cd",
        type=local,
        metavar="DIR",
        help="a folder with your own presets and recipes",
    )
    add("--config-name", "-cn", metavar="NAME", default="config", help="a recipe in that folder")
    add(
        "--info",
        "-i",
        nargs="?",
        const="all",
        metavar="TOPIC",
        help="show Hydra's own report",
        choices=["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"],
    )
    parser.set_defaults(multirun=False)
    if trains:
        add("--multirun", "-m", action="store_true", help="run once for each value in key=a,b,c")
    return parser


class App:
    def __init__(self, command: str, argv: Sequence[str], *, trains: bool = False) -> None:
        self._parser, self._plans = _parser(command, trains), command == "plan"
        self.args = args = self._parser.parse_intermixed_args(list(argv))
        self._name = user_files.without_suffix(args.config_name)
        self._folder = self._user_folder()
        self._hydra = self._start_hydra(command)
        self._loader = self._hydra.config_loader
        ours = (group for group in self._loader.list_groups("") if (PRESETS / group).is_dir())
        self._groups = [group for group in ours if group[0] != "_" and group != "hydra"]
        launchers.refuse_idle(args.overrides, trains=trains, sweeps=args.multirun)
        self._composed: DictConfig | None = None
        self.overrides = [normalise(o, self._groups, sweep=args.multirun) for o in args.overrides]

    def _user_folder(self) -> Path | None:
        if self.args.config_dir is None:
            return None
        folder = Path(self.args.config_dir).expanduser().resolve()
        if not folder.is_dir():
            raise UserError(f"--config-dir: {folder} is not a folder.")
        return None if folder == PRESETS else folder

    def _start_hydra(self, command: str) -> Hydra:
        version.setbase("1.3")
        ConfigStore.instance().store(name="schema", node=to_plain(RunConfig()))
        Plugins.instance().register(user_files.UserSource)
        launchers.register()
        user_files.UserSource.primary = self._name
        path = create_config_search_path(f"file://{PRESETS}")
        if self._folder is not None:
            place = f"{user_files.SCHEME}://{self._folder}"
            path.prepend("command-line", place, anchor=SearchPathQuery(provider="schema"))
        GlobalHydra.instance().clear()
        return Hydra.create_main_hydra2(task_name=command, config_search_path=path)

    def show(self) -> bool:
        """Answer --help, --cfg or --info. False if none was asked for."""
        args = self.args
        if args.help:
            print(self._parser.format_help(), "presets:", sep="\n")
            for group in self._groups:
                print(f"  {group}={listed(self._loader.get_group_options(group))}")
            print("  hydra/launcher=basic, slurm (its keys: hydra/launcher=slurm --cfg hydra)")
            print("\nkeys, with their values for this command line:\n")
        if args.help or args.cfg == "job":
            shown = to_plain(self.config())
            if args.package:
                if not (found := by_key(shown, [args.package])):
                    raise UserError(f"--package: the config has nothing at '{args.package}'.")
                shown = found[args.package]
            print(to_yaml(shown).removesuffix("...\n"), end="")
        elif args.cfg or args.info:
            with self.translated():
                if args.cfg:
                    request = self._name, self.overrides, args.cfg, args.package, args.resolve
                    self._hydra.show_cfg(*request)
                else:
                    self._hydra.show_info(args.info, self._name, self.overrides)
        return bool(args.help or args.cfg or args.info)

    def composed(self) -> DictConfig:
        """With -m, it lacks the overrides that are swept."""
        if self._composed is None:
            mode = RunMode.MULTIRUN if self.args.multirun else RunMode.RUN
            with self.translated():
                self._composed = self._hydra.compose_config(self._name, self.overrides, mode)
                unresolved: Any = OmegaConf.to_container(self._composed)
                limits.require_few_interpolations(unresolved)
        return self._composed

    def config(self) -> RunConfig:
        return self.typed(self.composed())

    def wants_a_sweep(self) -> bool:
        return bool(self.composed().hydra.sweeper.get("params"))

    def multirun(self, task: Callable[[Any], Any], *more: str) -> None:
        with self.translated():
            overrides = [*self.overrides, *more, "hydra.mode=MULTIRUN"]
            self._hydra.multirun(self._name, task, overrides, with_log_configuration=False)

    def typed(
        self, composed: DictConfig, job_dir: str | None = None, idle: Collection[str] = ()
    ) -> RunConfig:
        """Return one job's config. A sweep gives its `job_dir`, and `idle` keys to reset."""
        overrides = OmegaConf.to_container(composed.hydra.overrides.task)
        assert isinstance(overrides, list)
        layers: list[conflicts.Layer] = []
        with self.translated():
            HydraConfig.instance().set_config(composed)
            typed = {k.lstrip("+"): value for k, _, value in (o.partition("=") for o in overrides)}
            # Reading every file again takes time, and our other presets keep to their own keys.
            foreign = self._folder or composed.hydra.searchpath or self._name != "config"
            own = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
            plain: Any = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
            set_keys(plain, by_key(to_plain(RunConfig()), idle))
            loads = loaded.loads_settings(plain)
            searches = self._plans or pins.searches(plain)
            settles = loads or job_dir or defaults.may_apply(plain)
            if foreign or settles or searches or typed.keys() & {"experiment", "model"}:
                layers = list(self._layers(overrides))
                if self._folder is not None:
                    user_files.refuse_hidden(self._folder, [layer.name for layer in layers])
                conflicts.refuse_overridden(layers, typed)
        runs = not (self._plans or self.args.help or self.args.cfg)
        if loads:
            loaded.fill_in(plain, layers, typed, runs=runs, job_dir=job_dir)
        if searches:
            pins.leave_out(plain, layers, typed, everything=self._plans)
        if composed.hydra.runtime.choices.get("model") == "pretrained" and not any(
            by_key(plain, ["model.path"]).values()
        ):
            raise UserError("model=pretrained needs model.path: a Hugging Face name or folder.")
        if not settles:
            return parse(RunConfig, plain)
        given = loaded.given_keys(conflicts.chosen(layers, typed), typed)
        return defaults.settle(plain, given, runs=runs, job_dir=job_dir)

    def slurm(self, composed: DictConfig) -> SlurmConfig | None:
        with self.translated():
            return launchers.slurm_settings(composed, self.overrides)

    def _layers(self, overrides: list[str]) -> Iterator[conflicts.Layer]:
        composition = self._loader.compute_defaults_list(self._name, overrides, RunMode.RUN)
        for default in composition.defaults:
            name = default.config_path or ""
            if not name.startswith("hydra/"):
                source = next(s for s in self._loader.get_sources() if s.is_config(name))
                plain = OmegaConf.to_container(source.load_config(name).config)
                assert isinstance(plain, dict)
                plain.pop("defaults", None)
                values = dict(flatten(plain, default.package or ""))
                yield conflicts.Layer(name, default.parent, values)

    @contextlib.contextmanager
    def translated(self) -> Iterator[None]:
        """Hydra's errors, cut down to what the user can act on."""
        try:
            yield
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").rpartition("/")
            if group == "hydra/sweeper" and name == "optuna":
                raise UserError(
                    "The Optuna sweeper is not installed: pip install hydra-optuna-sweeper, or "
                    "install meshmoe with its extra, `optuna`."
                ) from None
            if group not in (*self._groups, "hydra/launcher", "hydra/sweeper"):
                raise UserError(
                    f"No config named '{error.missing_cfg_file}' was found. "
                    "--config-dir names the folder that holds your own."
                ) from None
            options = listed(self._loader.get_group_options(group))
            raise UserError(f"Unknown preset {group}={name}. Choose from: {options}.") from None
        except RecursionError:
            raise UserError("The config's files or interpolations are nested too deeply.") from None
        except OverrideParseException as error:
            raise UserError(
                f"Cannot read the override {error.override.lstrip('+')}: check its brackets, "
                "and put quotes round text with special characters."
            ) from None
        except (HydraException, OmegaConfBaseException) as error:
            lines = f"{error}\n{error.__cause__ or ''}".strip().splitlines()
            kept = [line for line in lines if line.strip() and "object_type" not in line]
            hints = [hint for sign, hint in _HINTS.items() if re.search(sign, str(error))]
            raise UserError("\n".join([*kept[:4], *hints]).replace("++", "")) from None
