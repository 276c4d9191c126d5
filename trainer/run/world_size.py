"""Finds how many ranks a job has, in all and on this machine."""

from meshmoe.launch.launcher import rank_from_environment
from meshmoe.launch.slurm.step import gpus_are_bound
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.config.layout import Layout, fewest_ranks
from meshmoe.trainer.config.run import RunConfig
from meshmoe.trainer.errors import UserError


def min_world_size(config: RunConfig) -> int:
    """Return `parallel.world_size`, or for `auto` the fewest ranks that the layout needs."""
    if (requested := config.parallel.world_size) != "auto":
        return requested
    return config.vision_plan.fewest_ranks(fewest_ranks(config.parallel.sizes))


def local_world_size(job: Job) -> int:
    """Return how many of the job's ranks run on this machine."""
    rank = rank_from_environment()
    return job.world_size if rank is None else rank.local_size


def layout_here(config: RunConfig, gpus: int | None) -> Layout:
    """Lay the job out on a launcher's ranks, on this machine's GPUs, or on CPU processes."""
    requested, rank = config.parallel.world_size, rank_from_environment()
    if rank is not None:
        world, per_node = rank.world_size, rank.local_size
        if requested not in ("auto", world):
            raise UserError(
                f"parallel.world_size={requested}, but the launcher started {world} ranks. "
                "Leave it at auto."
            )
    elif gpus and requested == "auto":
        world = per_node = gpus
    else:
        world = per_node = min_world_size(config)
    try:
        if gpus and per_node > gpus and not gpus_are_bound():
            raise UserError(f"{per_node} ranks on this machine need a GPU each.")
        return config.vision_plan.decoder_layout(world, per_node, config.parallel.sizes)
    except UserError as error:
        if gpus is None:
            raise
        raise UserError(
            f"{error}\nGPUs visible here: {gpus}. Add device=cpu to rehearse on the CPU."
        ) from None
