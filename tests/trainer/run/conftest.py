from tests.trainer.checkpoint.conftest import uninterrupted

__all__ = ["uninterrupted"]
