"""A Hugging Face hub on loopback, which serves the commits of one dataset."""

import hashlib
import http.server
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "lab/data"


class MockDatasets(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.downloads = []  # the name of each file of which bytes were sent
        self.tokens = set()  # each Authorization header

    def publish(self, files, ref="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.refs[ref] = files, commit
        return commit


def _entry(name, files):
    if name not in files:
        return {"type": "directory", "path": name, "oid": "0" * 40}
    digest = hashlib.sha1(files[name]).hexdigest()
    return {"type": "file", "path": name, "size": len(files[name]), "oid": digest}


def _with_folders(files):
    splits = (name.split("/") for name in files)
    return sorted({"/".join(parts[: n + 1]) for parts in splits for n in range(len(parts))})


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.tokens.add(self.headers.get("Authorization"))
        path = unquote(url.path).removeprefix("/api").removeprefix("/datasets/")
        if "gated" in path:
            return self.refuse(403, "GatedRepo")
        if not f"{path}/".startswith(f"{NAME}/"):
            return self.refuse(404, "RepoNotFound")
        action, revision, *parts = path.split("/")[2:] or ("revision", "main")
        commit, name = self.server.refs.get(revision, revision), "/".join(parts)
        if (files := self.server.commits.get(commit)) is None:
            return self.refuse(404, "RevisionNotFound")
        headers, names = {"X-Repo-Commit": commit}, _with_folders(files)
        if action == "resolve":
            return self.send_file(name, files, headers)
        if action == "tree":
            if name in files or name not in ("", *names):
                return self.refuse(404, "EntryNotFound")
            below = ".+" if "recursive=true" in url.query.lower() else "[^/]+"
            pattern = re.escape(f"{name}/".lstrip("/")) + below
            reply = [_entry(one, files) for one in names if re.fullmatch(pattern, one)]
        elif action == "paths-info":
            reply = [_entry(one, files) for one in parse_qs(body)["paths"] if one in names]
        else:
            reply = {"id": NAME, "sha": commit}
        return self.answer(200, json.dumps(reply).encode(), headers)

    do_HEAD = do_POST = do_GET

    def send_file(self, name, files, headers):
        if name not in files:
            return self.refuse(404, "EntryNotFound", headers)
        if self.command == "GET":
            self.server.downloads.append(name)
        content, headers["ETag"] = files[name], f'"{_entry(name, files)["oid"]}"'
        if match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, content[int(match[1]) : int(match[2]) + 1], headers)
        return self.answer(200, content, headers)

    def refuse(self, status, code, headers=None):
        self.answer(status, b"", {"X-Error-Code": code, **(headers or {})})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
