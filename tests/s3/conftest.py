"""Gives each test a folder in a real bucket, which it reaches through a proxy of its own."""

import secrets

import pytest
import s3fs

from tests.s3 import server
from tests.s3.proxy import Proxy


@pytest.fixture(scope="session")
def endpoint():
    with server.s3_server() as address:
        yield address


@pytest.fixture(scope="session")
def s3(endpoint):
    """A file system that goes around the proxy."""
    return server.client(endpoint)


@pytest.fixture(autouse=True)
def proxy(endpoint, monkeypatch, tmp_path):
    """The proxy that every `s3://` URL goes through, in this process and its children."""
    with Proxy(endpoint) as running:
        for name, value in server.environment(running.endpoint).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        s3fs.S3FileSystem.clear_instance_cache()  # a client keeps the address that it first read
        yield running


@pytest.fixture
def url():
    """The URL of an empty folder."""
    return f"s3://bucket/{secrets.token_hex(4)}"
