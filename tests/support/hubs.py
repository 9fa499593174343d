"""As much of the Hugging Face hub as its client needs for a download, on loopback."""

import contextlib
import hashlib
import http.server
import json
from urllib.parse import unquote, urlsplit

from tests.support.servers import mocking

REVISION = "a" * 40


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@contextlib.contextmanager
def hub_of(name, files, tags=None, gated=False):
    """Yields its address, and a list that gains the name of each file that is fetched.

    `files` are those of the main branch, and `tags` has those of other commits.
    """
    commits = {"main": (REVISION, files)}
    commits |= {tag: (_hash(tag.encode()), own) for tag, own in (tags or {}).items()}
    commits |= {commit[0]: commit for commit in commits.values()}
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            kind, *rest = unquote(urlsplit(self.path).path).partition(name)[2][1:].split("/")
            if (revision := rest[0] if rest else "main") not in commits:
                return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
            commit, own = commits[revision]
            headers = {"X-Repo-Commit": commit}
            if kind == "tree":
                tree = [
                    {"type": "file", "path": f, "size": len(own[f]), "oid": _hash(own[f])}
                    for f in own
                ]
                return self.answer(200, json.dumps(tree).encode(), headers)
            if kind != "resolve":
                described = {"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in own]}
                return self.answer(200, json.dumps(described).encode(), headers)
            if gated:
                return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
            fetched.extend([file := "/".join(rest[1:])] * (self.command == "GET"))
            return self.answer(200, own[file], headers | {"ETag": f'"{_hash(own[file])}"'})

        do_HEAD = do_GET

        def answer(self, status, content, headers):
            self.send_response(status)
            for pair in (headers | {"Content-Length": str(len(content))}).items():
                self.send_header(*pair)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        def log_message(self, *_):
            pass

    with mocking(Handler) as port:
        yield f"http://127.0.0.1:{port}", fetched


def _hash(content):
    return hashlib.sha1(content).hexdigest()
