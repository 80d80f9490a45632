"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        """The bytes of each REPO/FILE."""
        self.announced = {}
        """Headers that take the place of the true ones."""
        self.starts = []
        """The offset of each download."""
        self.faults = {"HEAD": [], "GET": []}
        """The replies that come before the true one: a status, headers and a body, or None to hang up."""
        self.bytes_per_reply = None
        self.ignores_ranges = False
        self.may_hang_up = threading.Event()
        self.may_hang_up.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.may_hang_up.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if listing := re.match(r"/api/models/([^/]+/[^/]+/)tree/", path):
            names = [name.removeprefix(listing[1]) for name in hub.files if name.startswith(listing[1])]
            rows = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]
            return self._reply(200, {}, json.dumps(rows).encode())
        name = re.sub(r"/resolve/\w+", "", path)[1:]
        if name not in hub.files:
            has_repo = any(known.split("/")[:2] == name.split("/")[:2] for known in hub.files)
            return self._reply(404, {"X-Error-Code": "EntryNotFound" if has_repo else "RepoNotFound"})
        data = hub.files[name]
        if faults := hub.faults[self.command]:
            return (fault := faults.pop(0)) and self._reply(*fault)
        if self.command == "HEAD":
            facts = {"X-Repo-Commit": COMMIT, "X-Linked-Size": len(data)}
            return self._reply(
                200, facts | {"X-Linked-Etag": hashlib.sha256(data).hexdigest()} | hub.announced
            )
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        hub.starts.append(start)
        status, body = (200, data) if hub.ignores_ranges else (206, data[start : last + 1])
        span = {} if hub.ignores_ranges else {"Content-Range": f"bytes {start}-{last}/{len(data)}"}
        self._reply(status, {"Content-Length": len(body)} | span, body[: hub.bytes_per_reply])
        return hub.may_hang_up.wait()

    do_HEAD = do_GET
