"""Writes a run's metrics to a TensorBoard event file in its folder."""

import io
import os
import textwrap
import time
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from meshmoe.trainer.metrics.jsonl import ANSWERS
from meshmoe.trainer.metrics.load import heatmap
from meshmoe.trainer.metrics.loggers.process import RunInfo


class Writer:
    """Writes a new event file. A resumed run adds one to those of its earlier attempts."""

    def __init__(self, run: RunInfo) -> None:
        folder = Path(run.folder, "tensorboard")
        folder.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._records = RecordWriter((folder / name).open("xb"))
        self._add(file_version="brain.Event:2")
        # A START event hides what earlier files hold from this step on, which is being run again.
        first = run.step + 1 if run.step else 0
        self._add(step=first, session_log=SessionLog(status=SessionLog.START))

    def write(self, row: dict[str, Any]) -> None:
        step, counts = row.pop("step"), row.pop("expert_load", None)
        answers = row.pop(ANSWERS, {})
        values = [Summary.Value(tag=key, simple_value=value) for key, value in row.items()]
        if answers:  # TensorBoard renders Markdown, so the text goes in as an indented code block
            text = textwrap.indent("\n\n".join(f"{q}\n{a}" for q, a in answers.items()), "    ")
            values += text_pb(ANSWERS, text).value
        if counts is not None:
            image, png = Image.fromarray(heatmap(counts)), io.BytesIO()
            image.save(png, "PNG")
            encoded = Summary.Image(
                height=image.height, width=image.width, encoded_image_string=png.getvalue()
            )
            values.append(Summary.Value(tag="expert_load", image=encoded))
        self._add(step=step, summary=Summary(value=values))

    def close(self, *, failed: bool) -> None:
        self._records.close()

    def _add(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()
