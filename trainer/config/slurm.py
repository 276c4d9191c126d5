"""The settings of the SLURM launcher. They live under `hydra.launcher`, outside `RunConfig`."""

import re
from dataclasses import dataclass, field

from meshmoe.models.config.fields import Auto, Count, NonNegativeInt, Positive, Ranks

PREFIX = "hydra.launcher."

# The sbatch flags that meshmoe sets itself, each with the key to use instead, if there is one.
_RESERVED_FLAGS = {
    "array": "array_parallelism",
    "cpus-per-task": "cpus_per_task",
    "nodes": "nodes",
    "ntasks": "nodes, with parallel.world_size",
    "ntasks-per-node": "nodes, with parallel.world_size",
    "partition": "partition",
    "signal": "signal_delay_s",
    "time": "timeout_min",
    **dict.fromkeys(("output", "error", "open-mode", "wait", "wrap", "parsable", "quiet"), ""),
    **dict.fromkeys(("requeue", "no-requeue", "clusters"), ""),
}


@dataclass(frozen=True)
class SlurmConfig:
    """With `hydra/launcher=slurm`. See [clusters](clusters.md)."""

    nodes: Ranks = 1
    """Nodes for each job. Its ranks are spread evenly over them."""
    gpus_per_node: NonNegativeInt | Auto = "auto"
    """GPUs on each node. A number also sets the ranks per node, unless `parallel.world_size` does.
    auto: one for each rank, if `device=cuda` or the partition has GPUs."""
    gpu_type: str | None = None
    """SLURM's name for the kind of GPU, such as `h100`."""
    cpus_per_task: Count | Auto = "auto"
    """Cores for each rank. auto: 4 with a GPU, else 1."""
    mem_gb: Positive | None = None
    """Memory on each node, in GB. null: the cluster's default."""
    timeout_min: Count = 240
    """The time limit, in minutes. A job that needs longer requeues itself."""
    signal_delay_s: Count = 600
    """The grace period: how many seconds before the time limit the job saves and requeues
    itself."""
    partition: str | None = None
    """The partition. null: the cluster's default."""
    account: str | None = None
    """The account. null: your default."""
    qos: str | None = None
    """The quality of service. null: your default."""
    name: str | None = None
    """The jobs' name in the queue. null: that of the run's folder, or the sweep's."""
    array_parallelism: Count = 32
    """The most jobs of a sweep that run at once."""
    setup: list[str] = field(default_factory=list)
    """Shell lines that run before the ranks start. Write `$NAME`: `${NAME}` is Hydra's."""
    additional_parameters: dict[str, bool | int | str] = field(default_factory=dict)
    """More sbatch flags, without their dashes. true: a flag that takes no value."""
    srun_args: list[str] = field(default_factory=list)
    """More arguments for srun."""
    wait: bool = True
    """Wait until the jobs have ended, and show their results and errors."""
    dry_run: bool = False
    """Check the jobs and print the batch script, but submit nothing."""

    def __post_init__(self) -> None:
        self._check_lines()
        if self.signal_delay_s >= min(60 * self.timeout_min, 65_536):  # SLURM keeps 16 bits
            raise ValueError(
                f"{PREFIX}signal_delay_s={self.signal_delay_s} leaves no time to train in "
                f"{PREFIX}timeout_min={self.timeout_min}, or is over SLURM's 65,535. Lower it."
            )
        for flag in set(map(_sbatch_spelling, self.additional_parameters)) & _RESERVED_FLAGS.keys():
            instead = f" Use {PREFIX}{_RESERVED_FLAGS[flag]}." if _RESERVED_FLAGS[flag] else ""
            raise ValueError(f"{PREFIX}additional_parameters cannot set --{flag}.{instead}")

    def _check_lines(self) -> None:
        """Refuse a line break in an #SBATCH value: what follows it would run as shell code."""
        texts = {key: value for key, value in vars(self).items() if isinstance(value, str)}
        for flag, value in self.additional_parameters.items():
            if not re.fullmatch(r"[\w-]+", flag):
                raise ValueError(f"{PREFIX}additional_parameters: {flag!r} is no flag's name.")
            texts[f"additional_parameters.{flag}"] = str(value)
        for key, text in texts.items():
            if not text.isprintable():
                raise ValueError(f"{PREFIX}{key} must be one line of text, and is {text!r}.")

    @property
    def flags(self) -> dict[str, bool | int | str]:
        """The additional sbatch flags, spelled as sbatch takes them."""
        given = self.additional_parameters.items()
        return {_sbatch_spelling(flag): value for flag, value in given if value is not False}


def _sbatch_spelling(flag: str) -> str:
    return flag.strip("-").replace("_", "-")
