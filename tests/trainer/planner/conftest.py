import pytest


@pytest.fixture(autouse=True)
def one_cache(tmp_path_factory, monkeypatch):
    """Let these tests share their traces and calibrations, and keep them out of the home folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
