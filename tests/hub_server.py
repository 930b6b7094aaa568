"""Loopback servers for the parts of the Hugging Face hub's and S3's HTTP APIs that the package uses.

The hub serves folders named TYPE/OWNER/NAME/REVISION.
"""

import base64
import functools
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


def digest(text):
    return hashlib.sha1(text if isinstance(text, bytes) else text.encode()).hexdigest()


def digest_of_file(path):
    status = path.stat()
    return _digest_of_version(path, status.st_size, status.st_mtime_ns)


@functools.cache
def _digest_of_version(path, *version):
    return digest(path.read_bytes())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.is_refused():
            return None
        url = urlsplit(self.path)
        if url.path.endswith("/auth-check/write"):
            return self.respond(200, b"{}") if self.may_write() else None
        api = re.fullmatch(
            r"/api/(models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?", url.path
        )
        file = re.fullmatch(r"/(?:(datasets)/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)", url.path)
        kind, name, verb, revision, inner = (api or file).groups() if api or file else ("", "", "", "", "")
        revisions = list((self.server.root / (kind or "models") / name).glob("*")) if name else []
        folder = next((each for each in revisions if (revision or "main") in (each.name, digest(each.name))), None)
        if folder is None:
            return self.respond(404, b"{}", {"X-Error-Code": "RevisionNotFound" if revisions else "RepoNotFound"})
        path, commit = folder / unquote(inner or ""), digest(folder.name)
        if not path.exists():
            return self.respond(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if verb == "resolve":
            return self.send_file(path, folder, commit)
        if verb == "tree":
            is_recursive = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            return self.respond(
                200, json.dumps([entry(p, folder) for p in path.glob("**/*" if is_recursive else "*")]).encode()
            )
        # The hub's `siblings` may be empty or cut short.
        return self.respond(200, json.dumps({"id": name, "sha": commit, "siblings": []}).encode())

    do_HEAD = do_GET

    def do_POST(self):
        """Create a model repository, or commit to one."""
        body, path = self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path).path
        self.server.posted.append(path)
        if path == "/api/validate-yaml":
            return self.respond(200, b"{}")
        if self.is_refused() or not self.may_write():
            return None
        if path == "/api/repos/create":
            name = "{organization}/{name}".format(**json.loads(body))
            (self.server.root / "models" / name / "main").mkdir(parents=True, exist_ok=True)
            return self.respond(200, json.dumps({"url": f"{self.server.url}/{name}"}).encode())
        name, verb = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(preupload|commit)/main", path).groups()
        if verb == "preupload":
            files = [
                {"path": each["path"], "uploadMode": "regular", "shouldIgnore": False}
                for each in json.loads(body)["files"]
            ]
            return self.respond(200, json.dumps({"files": files}).encode())
        for file in [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]:
            (self.server.root / "models" / name / "main" / file["path"]).write_bytes(base64.b64decode(file["content"]))
        commit = {"commitUrl": f"{self.server.url}/{name}/commit/{digest('main')}", "commitOid": digest("main")}
        return self.respond(200, json.dumps(commit).encode())

    def is_refused(self):
        """Answer with the first of `server.refusals` whose pattern is in the path, and use it up."""
        for pattern, status in list(self.server.refusals):
            if re.search(pattern, self.path):
                self.server.refusals.remove((pattern, status))
                self.respond(status, b"", {"RateLimit": '"resolvers";r=0;t=0'})
                return True
        return False

    def may_write(self):
        status = {"Bearer writer": 200, "Bearer reader": 403}.get(self.headers.get("Authorization"), 401)
        if status != 200:
            self.respond(status, b'{"error": "This token cannot write"}')
        return status == 200

    def send_file(self, path, folder, commit):
        start, stop = 0, path.stat().st_size
        headers, status = {"ETag": f'"{digest_of_file(path)}"', "X-Repo-Commit": commit}, 200
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop, status = int(wanted[1]), min(stop, int(wanted[2] or stop) + 1), 206
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{path.stat().st_size}"
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(stop - start)
        if self.command == "GET":
            self.server.fetched.append(str(path.relative_to(folder)))
            time.sleep(self.server.delays.get(path.suffix, 0))
        self.respond(status, content, headers)

    def respond(self, status, content, headers=None):
        self.server.sent.append(0 if self.command == "HEAD" else len(content))
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *details):
        pass


def entry(path, folder):
    name = str(path.relative_to(folder))
    if path.is_dir():
        return {"type": "directory", "path": name, "oid": digest(name), "size": 0}
    return {"type": "file", "path": name, "oid": digest_of_file(path), "size": path.stat().st_size}


class S3Handler(Handler):
    """Serves listings and range requests, with one folder for each bucket."""

    def do_GET(self):
        if self.is_refused():
            return None
        url = urlsplit(self.path)
        path, query = self.server.root / unquote(url.path).strip("/"), parse_qs(url.query)
        if "list-type" in query and path.is_dir():
            names = {str(file.relative_to(path)): file.stat().st_size for file in path.rglob("*") if file.is_file()}
            prefix = query.get("prefix", [""])[0]
            items = [
                f"<Contents><Key>{n}</Key><Size>{size}</Size></Contents>"
                for n, size in names.items()
                if n.startswith(prefix)
            ]
            return self.respond(200, f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode())
        if path.is_file():
            return self.send_file(path, self.server.root, "")
        return self.respond(404, b"<Error><Code>NoSuchBucket</Code><Message>No such bucket</Message></Error>")

    do_HEAD = do_GET


@contextmanager
def serve(root, handler=Handler):
    """Yield a server with `root` and `url`. It lists the files `fetched`, the paths `posted` and the bytes `sent`.

    Set its `delays`, in seconds by file suffix, and its `refusals`, as (pattern, HTTP status).
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.root = root
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.fetched = []
        server.posted = []
        server.sent = []
        server.delays = {}
        server.refusals = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
