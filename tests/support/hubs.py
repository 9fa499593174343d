"""As much of the Hugging Face hub as its client needs for a download, on loopback."""

import contextlib
import hashlib
import http.server
import json
from urllib.parse import urlsplit

from tests.support.servers import mocking

REVISION = "a" * 40


@contextlib.contextmanager
def hub_of(name, files):
    """Yields its address, and a list that gains the name of each file that is fetched."""
    fetched, hashes = (
        [],
        {file: hashlib.sha1(content).hexdigest() for file, content in files.items()},
    )
    tree = [{"type": "file", "path": f, "size": len(files[f]), "oid": hashes[f]} for f in files]
    described = {"id": name, "sha": REVISION, "siblings": [{"rfilename": file} for file in files]}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            file = path.rpartition("/")[2]
            if path.startswith("/api/"):
                content = json.dumps(tree if "/tree/" in path else described).encode()
            else:
                content = files[file]
                fetched.extend([file] * (self.command == "GET"))
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("X-Repo-Commit", REVISION)
            self.send_header("ETag", f'"{hashes.get(file)}"')
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with mocking(Handler) as port:
        yield f"http://127.0.0.1:{port}", fetched
