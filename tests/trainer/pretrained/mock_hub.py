"""A Hugging Face hub on loopback, which serves folders as the commits of one model."""

import hashlib
import http.server
import json
from urllib.parse import unquote, urlsplit

NAME = "lab/model"


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # the files of each commit
        self.refs = {}
        self.pushes = []  # commits to which main moves, one after each look-up
        self.look_ups = 0  # of a branch or tag
        self.downloads = []  # the name of each file that was sent

    def publish(self, folder, ref="main"):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits[commit] = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.refs[ref] = commit
        return commit

    def look_up(self, revision):
        if revision not in self.refs:
            return revision if revision in self.commits else None
        commit = self.refs[revision]
        self.look_ups += 1
        if self.pushes:
            self.refs["main"] = self.pushes.pop(0)
        return commit


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        if "gated" in path:
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        if not path.startswith(f"/{NAME}"):
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        action, revision, *name = path.split("/")[3:] or ("revision", "main")
        if (commit := self.server.look_up(revision)) is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = self.server.commits[commit]
        digests = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action == "resolve":
            if self.command == "GET":
                self.server.downloads.append(name[0])
            headers = {"X-Repo-Commit": commit, "ETag": f'"{digests[name[0]]}"'}
            return self.answer(200, files[name[0]], headers)
        if action == "tree":
            reply = [
                {"type": "file", "path": file, "size": len(files[file]), "oid": digest}
                for file, digest in digests.items()
            ]
        else:
            reply = {"id": NAME, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        return self.answer(200, json.dumps(reply).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
