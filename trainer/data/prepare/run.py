"""Runs `meshmoe prepare`, as one process or as one of several tasks.

Each writes the shards of its own parts. Whichever then finds all parts done writes the manifest.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Sequence

from meshmoe.trainer.data.prepare.assemble import assemble
from meshmoe.trainer.data.prepare.documents import (
    corpus_kind,
    part_batches,
    require_good_rows,
    write_documents,
)
from meshmoe.trainer.data.prepare.folder import Folder
from meshmoe.trainer.data.prepare.image_fields import NO_IMAGE_FIELD
from meshmoe.trainer.data.prepare.options import IMAGE_SIZES, Options
from meshmoe.trainer.data.prepare.output import Writer
from meshmoe.trainer.data.prepare.parts import Part, Task, tasks_of
from meshmoe.trainer.data.prepare.progress import Progress, is_complete, part_of_file
from meshmoe.trainer.data.prepare.recipe import Recipe
from meshmoe.trainer.data.prepared import MANIFEST, UNFINISHED, Manifest
from meshmoe.trainer.errors import UserError

logger = logging.getLogger(__name__)


def prepare(recipe: Recipe, folder: Folder, workers: int, task: Task | None) -> Manifest | None:
    """Write the corpus or one task's parts of it, resuming an earlier attempt.

    Return the manifest, or None if other tasks have yet to finish. An `OSError` is the folder's.
    """
    progress = Progress(folder, recipe, by_tasks=task is not None)
    with contextlib.ExitStack() as stack:
        locked = False
        if folder.read([MANIFEST]) == [None]:
            folder.require_writable()
            locked = task is None and _is_ours(folder) and stack.enter_context(folder.lock())
        if manifest := already_prepared(progress, locked=locked):
            return manifest
        parts = recipe.parts if task is None else task.select(recipe.parts)
        if task is not None:
            _announce(task, parts, recipe)
            _require_same_inputs(progress, parts, task.total)
        _write_parts(progress, parts, workers)
        return finish(progress, task.total if task else 1)


def _is_ours(folder: Folder) -> bool:
    """Return whether a folder is empty or claimed. Any other is left without a lock file."""
    names = folder.sizes()
    return not names or UNFINISHED in names


def already_prepared(progress: Progress, *, locked: bool = False) -> Manifest | None:
    """Return the manifest if the corpus is finished, and refuse a folder that holds another."""
    if (manifest := progress.inspect(locked=locked)) is None:
        return None
    logger.info("%s is already prepared from these files.", progress.folder)
    if manifest.images:
        logger.info("note     it has copies of the images. If those changed, use a new --out")
    if locked or progress.folder.read([UNFINISHED]) != [None]:  # it was killed at the very end
        progress.clean_up()
    return manifest


def _announce(task: Task, parts: Sequence[Part], recipe: Recipe) -> None:
    logger.info(
        f"task     {task.number} of {task.total}: {len(parts)} of {len(recipe.parts)} parts"
    )
    note_idle_tasks(recipe, task.total)


def note_idle_tasks(recipe: Recipe, total: int) -> None:
    """Warn if there are more tasks than parts."""
    if (count := len(recipe.parts)) < total:
        logger.warning(
            f"note     only {count} of the {total} tasks will have work. A smaller --part-size "
            "makes more parts, unless the files are too few and cannot be sliced"
        )


def _require_same_inputs(progress: Progress, parts: Sequence[Part], total: int) -> None:
    """Refuse to join tasks whose inputs have since changed, except to do such a part again."""
    if progress.inputs_have_changed():
        stale = [part for part, _ in progress.unfinished(progress.done_parts())]
        if stale and not any(part in parts for part in stale) and not progress.finished():
            raise _stale_error(progress, stale, total)


def _write_parts(progress: Progress, parts: Sequence[Part], workers: int) -> None:
    pairs = list(zip(parts, progress.load(parts), strict=True))
    if shards := sum(entry.shard is not None for _, record in pairs for entry in record):
        logger.info("resumes  after %d complete shards", shards)
    if unfinished := [pair for pair in pairs if not is_complete(*pair)]:
        indices = {part.index for part, _ in unfinished}
        progress.rewind(unfinished)
        progress.folder.clear_abandoned(lambda name: part_of_file(name) in indices)
        writers = [Writer(progress, *pair) for pair in unfinished]
        write_documents(writers, progress.recipe.encoder, workers)


def finish(progress: Progress, total: int) -> Manifest | None:
    """Make the corpus if all parts are done, or else say which of `total` tasks are awaited."""
    parts, manifest = progress.recipe.parts, None
    done = {part.index for part in progress.done_parts()}
    awaited = [part for part in parts if part.index not in done]
    try:
        if not awaited:
            records = progress.load(parts)
            pairs = zip(parts, records, strict=True)
            if stale := [part for part, record in pairs if not is_complete(part, record)]:
                raise _stale_error(progress, stale, total)
            manifest = assemble(progress, records)
    except (OSError, UserError):
        # Two tasks may end together, and the faster then deletes what the slower is using.
        if not progress.finished():
            raise
    if (manifest := manifest or progress.finished()) is None:
        tasks = name_tasks(tasks_of(awaited, parts, total))
        logger.info(f"waits    for {tasks}. The last task to end writes {MANIFEST}")
        return None
    progress.clean_up()
    if not manifest.images:
        _note_unused_image_flags(progress.recipe.encoder.options)
    return manifest


def _stale_error(progress: Progress, stale: Sequence[Part], total: int) -> UserError:
    tasks = name_tasks(tasks_of(stale, progress.recipe.parts, total))
    return UserError(
        f"--out: the shards of {tasks} in {progress.folder} are damaged, or were made with "
        "another --skip-bad or --max-document-size, or from other versions of the inputs, such as "
        f"{stale[0].inputs[0][0].path}. Give all tasks the same, and run {tasks} again."
    )


def name_tasks(numbers: Iterable[int]) -> str:
    """Name sorted task numbers as `sbatch --array` takes them, such as "tasks 0,3-7"."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ranges = [[number for _, number in run] for _, run in runs]
    text = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ranges)
    return f"task {text}" if text.isdigit() else f"tasks {text}"


def try_first_batch(recipe: Recipe) -> None:
    """Tokenise the first rows, so that a wrong flag is refused before any task is submitted."""
    options = recipe.encoder.options
    for _, batch in itertools.islice(part_batches(recipe.parts[0], options, {}), 1):
        require_good_rows(encoded := recipe.encoder(batch), options)
        if len(encoded.lengths):
            corpus_kind(None, batch, options)


def _note_unused_image_flags(options: Options) -> None:
    for key in ("image_field", *IMAGE_SIZES):
        if (value := getattr(options, key)) not in (None, NO_IMAGE_FIELD):
            flag = f"--{key.replace('_', '-')} {value}"
            logger.warning("note     %s does nothing here: no row has an image", flag)
