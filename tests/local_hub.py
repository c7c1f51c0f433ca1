"""Enough of Hugging Face's hub, on the loopback address, for `huggingface_hub` to download from."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.downloaded, self.failing = {}, [], set()

    def publish(self, repository, folder, revision="main"):
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[repository, revision] = self.commits[repository, commit] = (commit, files)
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(revision|tree)/([^/]+)", path)
        repository, route, revision, *name = (api or re.fullmatch(r"/(.+?)/(resolve)/([^/]+)/(.+)", path)).groups()
        if (repository, revision) not in self.server.commits:
            is_known = any(known == repository for known, _ in self.server.commits)
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound" if is_known else "RepoNotFound"})
        commit, files = self.server.commits[repository, revision]
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if route == "revision":
            info = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        if route == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
            return self.reply(200, json.dumps(tree).encode())
        if name[0] in self.server.failing:
            return self.reply(400, b"")
        if self.command == "GET":
            self.server.downloaded.append(name[0])
        return self.reply(200, files[name[0]], {"X-Repo-Commit": commit, "ETag": f'"{digests[name[0]]}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
