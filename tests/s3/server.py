"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on the path."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import s3fs

KEY, SECRET = "writer-key", "writer-secret-never-logged"
READER_KEY, READER_SECRET = "reader-key", "reader-secret-never-logged"
_SERVICES = "master", "volume", "filer", "s3"
_SECONDS_TO_START = 90


def environment(endpoint, key=KEY, secret=SECRET):
    """Return the variables with which an S3 client reaches this server, and no other."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def client(endpoint):
    """Return a file system for a test's own look at the server."""
    options = {"use_listings_cache": False, "client_kwargs": {"region_name": "us-east-1"}}
    return s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint, **options)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [one.getsockname()[1] for one in sockets]


def _identity(key, secret, *actions):
    credentials = [{"accessKey": key, "secretKey": secret}]
    return {"name": key, "credentials": credentials, "actions": actions}


@contextlib.contextmanager
def s3_server():
    """Start a server with an empty bucket called `bucket`, and yield its endpoint."""
    flags = [f"-{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
    identities = [
        _identity(KEY, SECRET, "Admin", "Read", "List", "Tagging", "Write"),
        _identity(READER_KEY, READER_SECRET, "Read", "List"),
    ]
    with tempfile.TemporaryDirectory(prefix="s3-") as folder:
        Path(folder, "s3.json").write_text(json.dumps({"identities": identities}))
        command = [
            *("weed", "-logtostderr", "server", "-s3", "-s3.config=s3.json", "-dir=."),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-volume.max=64"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
            *(f"{flag}={port}" for flag, port in ports.items()),
        ]
        log = Path(folder, "log")
        with log.open("wb") as output:
            server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        try:
            endpoint = f"http://127.0.0.1:{ports['-s3.port']}"
            _wait_for(server, ports["-s3.port"], log)
            client(endpoint).mkdir("bucket")
            client(endpoint).pipe_file("bucket/ready", b"ready")
            yield endpoint
        finally:
            server.kill()
            server.wait()


def _wait_for(server, port, log):
    deadline = time.monotonic() + _SECONDS_TO_START
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
