"""The lines about the data in a run's start-up summary."""

from collections.abc import Iterator

from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.images import describe_images
from meshmoe.trainer.data.mixture import Position
from meshmoe.trainer.data.samples import Packs, Samples, Windows
from meshmoe.trainer.data.sources import SINGLE_SOURCE
from meshmoe.trainer.display import human, table
from meshmoe.trainer.errors import listed

_INDENT = " " * 11


def describe_data(job: Job, corpus: Corpus, start: Position) -> Iterator[str]:
    """Yield each source's size, and how many epochs of it the run will have read by its end."""
    data, sizes = job.config.data, job.config.train.batch_sizes
    mixture = corpus.train.with_offsets(start.source_offsets)
    final_counts = mixture.counts(start.samples_after(job.steps, sizes))
    if SINGLE_SOURCE in mixture.sources:
        size, *details = _describe(mixture.sources[SINGLE_SOURCE], final_counts[SINGLE_SOURCE])
        yield f"data     {data.path or data.kind}: {size}"
        yield from (_INDENT + line for line in details)
        return
    rows = []
    for name, samples in mixture.sources.items():
        size, *details = _describe(samples, final_counts[name])
        proportion = f"{float(mixture.proportions[name]):.1%}"
        rows.append([name, proportion, f"{data.sources[name].path}: {size}"])
        rows += [["", "", line] for line in details]
    yield "data     a mixture, with each source's share and its epochs by the last step"
    yield from (_INDENT + line for line in table(rows, "lrl"))


def _describe(samples: Samples, consumed: int) -> Iterator[str]:
    """Yield a source's size and epochs, and then the packing and images of any conversations."""
    tokens = (
        samples.packing.tokens if isinstance(samples, Packs) else len(samples) * samples.seq_length
    )
    yield f"{human(tokens)} tokens to train on, {consumed / len(samples):.2f} epochs"
    if isinstance(samples, Packs):
        truncated = f"; {samples.truncated:,} truncated" if samples.truncated else ""
        yield f"{samples.packing}{truncated}"
    if samples.tokens.images and len(grids := samples.image_grids()):
        yield describe_images(grids, samples.tokens.images.settings)


def data_notes(job: Job, corpus: Corpus) -> Iterator[str]:
    """Yield a note for each data setting that is valid but probably not what the user meant."""
    config = job.config
    if corpus.skipped_files:
        examples = listed(corpus.skipped_files[:5])
        yield f"not trained on, as they are named for evaluation: {examples}"
    has_chats = any(samples.tokens.is_chat for samples in corpus.all_samples())
    if config.data.too_long and not has_chats:
        yield "data.too_long does nothing here: the data has no conversations"
    for first, last in config.data.skip_steps:
        if first > job.steps:
            yield f"data.skip_steps: [{first},{last}] is after the last step, and skips nothing"
    if config.eval.every and not corpus.evaluation:
        yield "no evaluation: data.eval_fraction is 0, and eval.sets is empty"
    if config.eval.sets and not config.eval.every:
        yield "eval.sets are not evaluated: eval.every is 0"
    trained = {samples.tokens.fingerprint for samples in corpus.train.sources.values()}
    for name in config.eval.sets:
        if corpus.evaluation[name].tokens.fingerprint in trained:
            yield f"eval.sets.{name} is also trained on, so its loss is not a held-out one"
    for samples in corpus.train.sources.values():
        if not (isinstance(samples, Windows) and samples.mask_documents):
            continue
        if samples.end_token is None and not samples.tokens.has_documents:
            yield f"{samples.tokens.source} counts as one document. data.end_token would split it"
