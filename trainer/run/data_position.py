"""Finds where a run that continues a checkpoint goes on reading, in each source of its data."""

from dataclasses import replace

from meshmoe.trainer.checkpoint.changes import ConfigDiff
from meshmoe.trainer.checkpoint.format import DATA_SOURCE, TRAINING_DATA, RunState
from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.mixture import Position
from meshmoe.trainer.data.sources import SINGLE_SOURCE
from meshmoe.trainer.data.tokens import Tokens
from meshmoe.trainer.errors import listed
from meshmoe.trainer.run.ramp import ramp_offset


def data_position(
    job: Job, corpus: Corpus, state: RunState, diff: ConfigDiff
) -> tuple[Position, list[str]]:
    """Return where reading continues, and the names of the sources that are new to the run.

    Sources are matched by the fingerprint of their tokens, so they may be renamed or moved. Each
    gets an offset: how many more samples it has given than today's mixture would have drawn.
    """
    # With another sequence length, continue from the same token, rounded up to a sample.
    old_length, length = diff.saved["train.seq_length"], job.config.train.seq_length
    counts = {
        key: (one.samples * old_length + length - 1) // length for key, one in state.data.items()
    }
    fingerprints = {key: one.fingerprint for key, one in state.data.items()}
    if len(fingerprints) > 1:  # older checkpoints have only this entry, for their one source
        del fingerprints[TRAINING_DATA]
    # If two sources had the same tokens, the larger count wins.
    read = {fingerprints[key]: counts[key] for key in sorted(fingerprints, key=counts.__getitem__)}

    samples, offsets, new_sources, in_use = counts[TRAINING_DATA], {}, [], set()
    for name, drawn in corpus.train.counts(samples).items():
        tokens = corpus.train.sources[name].tokens
        in_use.add(tokens.fingerprint)
        if tokens.fingerprint not in read or _is_rewritten(tokens, state):
            new_sources.append(name)
            offsets[name] = -drawn
        elif fingerprints.get(DATA_SOURCE + name) == tokens.fingerprint:
            offsets[name] = counts[DATA_SOURCE + name] - drawn
        else:
            offsets[name] = read[tokens.fingerprint] - drawn

    dropped = {fingerprint: n for fingerprint, n in read.items() if fingerprint not in in_use}
    train, skips = job.config.train, job.config.data.skip_steps
    position = Position(state.step, samples, (), offsets, dropped)
    position = position.skipping(skips, diff.saved["data.skip_steps"], train.batch_sizes)
    position = replace(position, ramp_offset=ramp_offset(train, state))
    if len(new_sources) < len(offsets):  # evaluation must keep clear of what has been trained on
        unseen = min(state.unseen_fraction, diff.saved["data.eval_fraction"])
        position = replace(position, unseen_fraction=unseen)
    return position, new_sources


def _is_rewritten(tokens: Tokens, state: RunState) -> bool:
    """Return whether the full checksum shows a change that the sampled fingerprint missed."""
    if (checksum := tokens.checksum) is None:
        return False
    scheme = checksum.partition(":")[0]
    saved = (one.checksum for one in state.data.values() if one.fingerprint == tokens.fingerprint)
    comparable = {one for one in saved if one and one.partition(":")[0] == scheme}
    return bool(comparable) and checksum not in comparable


def replaced_data(corpus: Corpus, state: RunState, new_sources: list[str]) -> list[str]:
    """Describe each source that has kept its name but not its tokens. Added sources are allowed."""
    files = listed(corpus.skipped_files[:3])
    hint = f". If it has trained on {files}, rename those: they count as held out" if files else ""
    return [
        f"{corpus.train.sources[name].tokens.source} is not the data that the run has read{hint}"
        for name in new_sources
        if name == SINGLE_SOURCE or DATA_SOURCE + name in state.data
    ]
