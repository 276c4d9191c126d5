"""What is wrong with a URL or its store is one short error."""

import sys
import time

import fsspec
import pytest

from meshmoe.trainer.errors import UserError
from meshmoe.trainer.stores import locate, requesting, require_readable, require_writable
from tests.s3 import server
from tests.s3.proxy import FAIL, THROTTLE, VANISH


def test_a_check_leaves_nothing_behind(url, s3):
    require_writable("run_dir", url)
    assert s3.find(url) == []


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("s3://absent/run", "the bucket of s3://absent/run does not exist"),
        ("s3://", "names no bucket"),
        ("s3://bucket/a//b", "two slashes"),
        ("https://hush@127.0.0.1/run", "holds a password"),
        ("s4://bucket/run", "knows no store called 's4'"),
        ("s3://key:hush/hush@bucket/run", "holds a password"),
        ("https://127.0.0.1/run?signature=hush", "holds a password or a query"),
    ],
)
def test_a_bad_url_is_named(bad, message):
    with pytest.raises(UserError, match=message) as raised:
        require_writable("run_dir", bad)
    assert str(raised.value).startswith("run_dir: ") and "hush" not in str(raised.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "gs", raising=False)
    assert "gs" in fsspec.available_protocols()
    with pytest.raises(UserError, match=r"with its \[gcs\] extra"):
        locate("gs://bucket/run", "run_dir")


def test_a_denied_write_is_named(url, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", server.READER_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", server.READER_SECRET)
    require_readable("run_dir", url)
    with pytest.raises(UserError, match="cannot be written: Access Denied"):
        require_writable("run_dir", url)


def test_wrong_credentials_are_named(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(UserError, match=r"cannot be read: .*signature"):
        require_readable("run_dir", url)


def test_a_store_that_is_down_is_refused_quickly(url, proxy):
    proxy.fault, started = lambda *_: VANISH, time.monotonic()
    with pytest.raises(UserError, match="cannot be read"):
        require_readable("run_dir", url)
    assert time.monotonic() - started < 20


def test_the_client_retries_each_kind_of_fault(url, proxy, s3):
    faults, path = [THROTTLE, FAIL, VANISH], locate(url) / "file"
    proxy.fault = lambda *_: faults.pop() if faults else None
    with requesting(path):
        path.write_bytes(b"kept")
    assert s3.cat_file(f"{url}/file") == b"kept" and not faults
