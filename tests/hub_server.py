"""The part of the Hugging Face hub's HTTP API that we use, over folders named TYPE/OWNER/NAME/REVISION.

And likewise of S3's.
"""

import base64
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


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        api = re.fullmatch(
            r"/api/(models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?", url.path
        )
        file = re.fullmatch(r"/(?:(datasets)/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)", url.path)
        kind, name, verb, revision, inner = (api or file).groups() if api or file else ("", "", "", "", "")
        revisions = list((self.server.root / (kind or "models") / name).glob("*")) if name else []
        folder = next((each for each in revisions if (revision or "main") in (each.name, digest(each.name))), None)
        if folder is None:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound" if revisions else "RepoNotFound"})
        path, commit = folder / unquote(inner or ""), digest(folder.name)
        if not path.exists():
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if verb == "resolve":
            return self.send_file(path, folder, commit)
        if verb == "tree":
            is_deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            return self.answer(
                200, json.dumps([entry(p, folder) for p in path.glob("**/*" if is_deep else "*")]).encode()
            )
        siblings = [{"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*") if p.is_file()]
        return self.answer(200, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def do_POST(self):
        """Creating a model's repository, and committing to it."""
        body, path = self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path).path
        self.server.posted.append(path)
        if path == "/api/validate-yaml":
            return self.answer(200, b"{}")
        if self.headers.get("Authorization") != "Bearer writer":
            return self.answer(401, b'{"error": "Invalid token"}')
        if path == "/api/repos/create":
            name = "{organization}/{name}".format(**json.loads(body))
            (self.server.root / "models" / name / "main").mkdir(parents=True, exist_ok=True)
            return self.answer(200, json.dumps({"url": f"{self.server.url}/{name}"}).encode())
        name, verb = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(preupload|commit)/main", path).groups()
        if verb == "preupload":
            files = [
                {"path": each["path"], "uploadMode": "regular", "shouldIgnore": False}
                for each in json.loads(body)["files"]
            ]
            return self.answer(200, json.dumps({"files": files}).encode())
        for file in [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]:
            (self.server.root / "models" / name / "main" / file["path"]).write_bytes(base64.b64decode(file["content"]))
        commit = {"commitUrl": f"{self.server.url}/{name}/commit/{digest('main')}", "commitOid": digest("main")}
        return self.answer(200, json.dumps(commit).encode())

    def send_file(self, path, folder, commit):
        content = path.read_bytes()
        headers, status = {"ETag": f'"{digest(content)}"', "X-Repo-Commit": commit}, 200
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(wanted[1]), min(len(content), int(wanted[2] or len(content)) + 1)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            content, status = content[start:stop], 206
        if self.command == "GET":
            self.server.fetched.append(str(path.relative_to(folder)))
            time.sleep(self.server.delays.get(path.suffix, 0))
        self.answer(status, content, headers)

    def answer(self, status, content, headers=None):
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
    return {"type": "file", "path": name, "oid": digest(path.read_bytes()), "size": path.stat().st_size}


class S3Handler(Handler):
    """Listing and ranged reading, over a folder for each bucket."""

    def do_GET(self):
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
            return self.answer(200, f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode())
        if path.is_file():
            return self.send_file(path, self.server.root, "")
        return self.answer(404, b"<Error><Code>NoSuchBucket</Code><Message>No such bucket</Message></Error>")

    do_HEAD = do_GET


@contextmanager
def serve(root, handler=Handler):
    """The server has `root`, `url`, and the list of the files `fetched`, and `delays` in seconds by suffix."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.root, server.url, server.fetched = root, f"http://127.0.0.1:{server.server_port}", []
        server.delays, server.posted = {}, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
