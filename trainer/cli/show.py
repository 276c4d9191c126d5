"""`--help`, `--cfg` and `--info` for the commands that take a config: train, verify and plan."""

from meshmoe.trainer.compose.app import App
from meshmoe.trainer.config.schema import by_key, to_plain, to_yaml
from meshmoe.trainer.errors import UserError, listed


def show_config(app: App) -> bool:
    """Print what `--help`, `--cfg` or `--info` asks for. Return False if none of them was given."""
    args = app.args
    if args.help:
        _print_help(app)
        _print_config(app)
    elif args.cfg == "job":
        _print_config(app)
    elif args.cfg or args.info:
        app.show_hydra_report()
    else:
        return False
    return True


def _print_help(app: App) -> None:
    print(app.parser.format_help())
    print("presets:")
    for group, names in app.presets().items():
        print(f"  {group}={listed(names)}")
    print("  hydra/launcher=basic, slurm (its keys: hydra/launcher=slurm --cfg hydra)")
    print("\nkeys, with their values for this command line:\n")


def _print_config(app: App) -> None:
    values, section = to_plain(app.config()), app.args.package
    if section:
        found = by_key(values, [section])
        if not found:
            raise UserError(f"--package: the config has nothing at '{section}'.")
        values = found[section]
    print(to_yaml(values).removesuffix("...\n"), end="")  # YAML ends a lone scalar with "..."
