"""The `hydra/launcher` group, and the few of Hydra's own keys that have an effect here."""

from collections.abc import Collection, Iterable

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from meshmoe.trainer.config.schema import parse, to_plain
from meshmoe.trainer.config.slurm import PREFIX, SlurmConfig
from meshmoe.trainer.errors import UserError

_LOCAL, _SLURM = (f"hydra_plugins.meshmoe_launchers.{kind}Launcher" for kind in ("Local", "Slurm"))
_FOR_SWEEPS = "hydra/sweeper", "hydra.sweeper.", "hydra.sweep.dir="


def register() -> None:
    """After Hydra has loaded its plugins: ours takes the place of its `basic`."""
    for name, node in (
        ("basic", {"_target_": _LOCAL}),
        ("slurm", {"_target_": _SLURM, **to_plain(SlurmConfig())}),
    ):
        ConfigStore.instance().store(group="hydra/launcher", name=name, node=node)


def refuse_idle(overrides: Iterable[str], *, trains: bool, sweeps: bool) -> None:
    for override in (one.lstrip("+") for one in overrides):
        if override.startswith(("hydra/launcher", PREFIX)):
            if not trains:
                raise UserError(f"{override} is only for `train`. This command runs right here.")
        elif override.startswith(_FOR_SWEEPS):
            if not sweeps:
                raise UserError(f"{override} has an effect only with -m. The folder is run_dir.")
        elif override.startswith(("hydra.", "hydra/")):
            raise UserError(f"{override} has no effect in meshmoe. The folder is run_dir.")


def slurm_settings(composed: DictConfig, overrides: Collection[str]) -> SlurmConfig | None:
    """None: the job runs on this machine."""
    settings = OmegaConf.to_container(composed.hydra.launcher, resolve=True, throw_on_missing=True)
    assert isinstance(settings, dict)
    if (target := settings.pop("_target_")) == _SLURM:
        return parse(SlurmConfig, settings, PREFIX)
    if target != _LOCAL:
        raise UserError(f"{target} cannot start ranks. Use hydra/launcher=slurm, or basic.")
    for override in overrides:
        if override.lstrip("+").startswith(PREFIX):
            raise UserError(f"{override.lstrip('+')} has no effect. Add hydra/launcher=slurm.")
    if settings and "hydra/launcher=basic" not in overrides:
        raise UserError(
            f"A recipe sets {PREFIX}{next(iter(settings))!s}, but no launcher is chosen. Add "
            "hydra/launcher=slurm, or hydra/launcher=basic to run here."
        )
    return None
