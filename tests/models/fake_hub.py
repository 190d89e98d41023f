"""A fake Hugging Face server on a loopback port, with only the endpoints that a download uses."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), FakeHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.error_response = None  # The HTTP status and the X-Error-Code value.
        self.truncation_offsets = []  # The byte count at which each of the next downloads ends.
        self.has_range_support = True
        self.should_corrupt = False
        self.size_overrides = {}  # Incorrect sizes to report in the listing, by path.
        self.downloads = []  # The path and the requested offset of each download.
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def stop_server(self):
        self.shutdown()
        self.server_close()

    def build_tree_entry(self, path):
        size = self.size_overrides.get(path, len(self.files[path]))
        lfs = {"oid": hashlib.sha256(self.files[path]).hexdigest(), "size": size, "pointerSize": 1}
        return {"type": "file", "path": path, "size": size, "oid": "0" * 40, "lfs": lfs}


class FakeHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.error_response:
            self.write_response(hub.error_response[0], b"", {"X-Error-Code": hub.error_response[1]})
        elif "/tree/" in path:
            self.write_response(
                200, json.dumps(list(map(hub.build_tree_entry, hub.files))).encode()
            )
        elif path.startswith("/api/"):
            self.write_response(200, json.dumps({"id": "a/b", "sha": COMMIT}).encode())
        elif "/resolve/" in path:
            self.write_response(
                302, b"", {"Location": "/cdn/" + self.path.partition(f"{COMMIT}/")[2]}
            )
        else:
            self.serve_download(hub, path.removeprefix("/cdn/"))

    def serve_download(self, hub, path):
        offset = int(self.headers["Range"].strip("bytes=-"))
        hub.downloads.append((path, offset))
        content = hub.files[path].swapcase() if hub.should_corrupt else hub.files[path]
        status, body = (206, content[offset:]) if hub.has_range_support else (200, content)
        self.write_response(
            status,
            body,
            max_bytes=hub.truncation_offsets.pop(0) if hub.truncation_offsets else None,
        )

    def write_response(self, status, body, headers=None, max_bytes=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:max_bytes])

    def log_message(self, *details):
        pass
