"""An HTTP proxy in front of the S3 server, which records requests and can delay or fail them."""

import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

THROTTLE, FAIL, VANISH, REFUSE = "throttle", "fail", "vanish", "refuse"
_ERRORS = {THROTTLE: (503, "SlowDown"), FAIL: (500, "InternalError"), REFUSE: (403, "AccessDenied")}


class Request(NamedTuple):
    method: str
    path: str  # with its query
    sent: int  # bytes of the request's body
    received: int


class Proxy(ThreadingHTTPServer):
    """`delay` is added to every request. `fault(method, path)` may return one of the faults."""

    request_queue_size = 256  # a rank opens 64 connections at once

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.endpoint = urlsplit(upstream), f"http://127.0.0.1:{self.server_port}"
        self.delay, self.fault, self.requests = 0.0, lambda method, path: None, []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests kill clients in the middle of a request."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _relay(self):
        proxy, length = self.server, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        time.sleep(proxy.delay)
        fault = proxy.fault(self.command, self.path)
        if fault == VANISH or len(body) < length:
            self.close_connection = True
        elif fault:
            status, code = _ERRORS[fault]
            text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self._answer(status, [("Content-Length", len(text))], text)
        else:
            upstream = http.client.HTTPConnection(proxy.upstream.hostname, proxy.upstream.port)
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            content = response.read()
            upstream.close()
            headers = dict(response.getheaders())
            if headers.pop("Transfer-Encoding", None):
                headers["Content-Length"] = len(content)
            proxy.requests.append(Request(self.command, self.path, length, len(content)))
            self._answer(response.status, headers.items(), content)

    def _answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay

    def log_message(self, *args):
        pass
