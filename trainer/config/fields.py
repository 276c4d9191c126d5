"""Field types that only the trainer's config groups use."""

from typing import Annotated, Literal

from annotated_types import Ge, Le

Ratio = Annotated[float, Ge(0), Le(1)]
Ranks = Annotated[int, Ge(1), Le(1 << 17)]
DeviceType = Literal["cpu", "cuda"]
Precision = Literal["bf16", "fp16", "fp32"]
DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
