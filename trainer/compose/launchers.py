"""The `hydra/launcher` group, and the few `hydra.*` keys that have an effect in meshmoe."""

from collections.abc import Collection, Iterable

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from meshmoe.trainer.config.schema import parse, to_plain
from meshmoe.trainer.config.slurm import PREFIX, SlurmConfig
from meshmoe.trainer.errors import UserError

_LOCAL_LAUNCHER = "hydra_plugins.meshmoe_launchers.LocalLauncher"
_SLURM_LAUNCHER = "hydra_plugins.meshmoe_launchers.SlurmLauncher"
_SWEEP_OVERRIDES = "hydra/sweeper", "hydra.sweeper.", "hydra.sweep.dir="


def register() -> None:
    """Register both launchers. Call it after Hydra loads its plugins, to replace their `basic`."""
    store = ConfigStore.instance()
    store.store(group="hydra/launcher", name="basic", node={"_target_": _LOCAL_LAUNCHER})
    slurm = {"_target_": _SLURM_LAUNCHER, **to_plain(SlurmConfig())}
    store.store(group="hydra/launcher", name="slurm", node=slurm)


def check_hydra_overrides(overrides: Iterable[str], *, launches: bool, sweeps: bool) -> None:
    """Refuse an override of Hydra's settings that this command would ignore."""
    for text in overrides:
        override = text.lstrip("+")
        if override.startswith(("hydra/launcher", PREFIX)):
            if not launches:
                raise UserError(f"{override} is only for `train`. This command runs right here.")
        elif override.startswith(_SWEEP_OVERRIDES):
            if not sweeps:
                raise UserError(f"{override} has an effect only with -m. The folder is run_dir.")
        elif override.startswith(("hydra.", "hydra/")):
            raise UserError(f"{override} has no effect in meshmoe. The folder is run_dir.")


def slurm_config(composed: DictConfig, overrides: Collection[str]) -> SlurmConfig | None:
    """Return the validated SLURM settings, or None if the job runs on this machine."""
    settings = OmegaConf.to_container(composed.hydra.launcher, resolve=True, throw_on_missing=True)
    assert isinstance(settings, dict)
    target = settings.pop("_target_")
    if target == _SLURM_LAUNCHER:
        return parse(SlurmConfig, settings, PREFIX)
    if target != _LOCAL_LAUNCHER:
        raise UserError(f"{target} cannot start ranks. Use hydra/launcher=slurm, or basic.")
    for override in overrides:
        if override.lstrip("+").startswith(PREFIX):
            raise UserError(f"{override.lstrip('+')} has no effect. Add hydra/launcher=slurm.")
    # Naming the basic launcher is how a user rehearses a SLURM recipe locally.
    if settings and "hydra/launcher=basic" not in overrides:
        raise UserError(
            f"A recipe sets {PREFIX}{next(iter(settings))!s}, but no launcher is chosen. Add "
            "hydra/launcher=slurm, or hydra/launcher=basic to run here."
        )
    return None
