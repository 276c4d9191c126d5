from tests.trainer.parallel.context.helpers import data  # noqa: F401
