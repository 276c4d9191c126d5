"""What the start-up summary says of the data."""

from collections.abc import Iterator

from meshmoe.trainer.config.job import Job
from meshmoe.trainer.data.corpus import Corpus
from meshmoe.trainer.data.position import Position
from meshmoe.trainer.data.samples import Packs, Windows
from meshmoe.trainer.data.sources import ONLY
from meshmoe.trainer.display import human
from meshmoe.trainer.errors import listed

_INDENT = " " * 11


def describe_data(job: Job, corpus: Corpus, start: Position) -> Iterator[str]:
    data, batch = job.config.data, job.config.train.global_batch_size
    mixture = corpus.train.led_by(start.leads)
    by_the_end = mixture.counts(start.first_sample(job.steps, batch) + batch)
    if data.sources:
        yield "data     a mixture, with each source's share and its epochs by the last step"
    width = max(map(len, mixture.sources))
    for name, samples in mixture.sources.items():
        packing = samples.packing if isinstance(samples, Packs) else None
        size = packing.tokens if packing else len(samples) * samples.seq_length
        facts = f"{human(size)} tokens to train on, {by_the_end[name] / len(samples):.2f} epochs"
        if name == ONLY:
            yield f"data     {data.path or data.kind}: {facts}"
        else:
            share = f"{float(mixture.shares[name]):6.1%}"
            yield f"{_INDENT}{name:<{width}} {share}  {data.sources[name].path}: {facts}"
        if packing:
            indent = _INDENT + ("" if name == ONLY else " " * (width + 9))
            count = samples.truncated if isinstance(samples, Packs) else 0
            yield f"{indent}{packing}{f'; {count:,} truncated' if count else ''}"


def data_notes(job: Job, corpus: Corpus) -> Iterator[str]:
    config = job.config
    if corpus.passed_over:
        yield f"not trained on, as they are named for evaluation: {listed(corpus.passed_over[:5])}"
    if config.data.too_long and not any(one.tokens.is_chat for one in corpus.all_samples()):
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
    for one in corpus.train.sources.values():
        unmarked = isinstance(one, Windows) and one.masked and one.end_token is None
        if unmarked and not one.tokens.has_documents:
            yield f"{one.tokens.source} counts as one document. data.end_token would cut it"
