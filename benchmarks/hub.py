"""A mock of the Hugging Face hub on loopback, which serves folders from disk.

with serve_hub(folder, home) as hub:
    subprocess.run(["splitreel", "generate", "--model", hub.model, ...], env=os.environ | hub.environment)
"""

import hashlib
import json
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

LARGE_FILE_SUFFIXES = {".safetensors", ".bin", ".pth", ".model"}  # the hub keeps these in Git LFS
MAX_HASHED_BYTES = 2**26
API_PATH = re.compile(r"/api/models/(?P<model>[^/]+/[^/]+)(?:/(?P<route>revision|tree)/(?P<revision>.+))?")
FILE_PATH = re.compile(r"/(?P<model>[^/]+/[^/]+)/(?P<route>resolve)/(?P<revision>[^/]+)/(?P<name>.+)")


@dataclass(frozen=True)
class HubFile:
    path: Path
    size: int
    git_id: str
    lfs_id: str | None

    @classmethod
    def of(cls, path: Path) -> "HubFile":
        stat = path.stat()
        # Hashing 28 GB takes minutes. The client only names its copy by the id, and does not verify it.
        huge = stat.st_size > MAX_HASHED_BYTES
        content = f"{path} {stat.st_size} {stat.st_mtime_ns}".encode() if huge else path.read_bytes()
        lfs_id = hashlib.sha256(content).hexdigest() if huge or path.suffix in LARGE_FILE_SUFFIXES else None
        in_git = content if lfs_id is None else f"oid sha256:{lfs_id}".encode()
        return cls(path, stat.st_size, hashlib.sha1(b"blob %d\0" % len(in_git) + in_git).hexdigest(), lfs_id)

    def describe(self, name: str) -> dict[str, Any]:
        entry: dict[str, Any] = {"type": "file", "path": name, "size": self.size, "oid": self.git_id}
        if self.lfs_id is not None:
            entry["lfs"] = {"oid": self.lfs_id, "size": self.size, "pointerSize": 134}
        return entry


class Hub(ThreadingHTTPServer):
    model = "maker/model"

    def __init__(self, home: Path) -> None:
        super().__init__(("127.0.0.1", 0), Request)
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        self.commits: dict[str, dict[str, dict[str, HubFile]]] = {}  # by model, then commit (oldest first), then name
        self.fetched: list[str] = []  # the name of each file whose content was asked for
        # Sees each request first. It plants a fault by answering the request itself and returning True.
        self.intercept: Callable[[Request], bool] = lambda request: False

    def commit(self, folder: Path, model: str = model) -> str:
        """Makes the folder's files the model's newest commit, and returns its id. The files are not copied."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): HubFile.of(path) for path in paths}
        commits = self.commits.setdefault(model, {})
        contents = [(name, file.git_id) for name, file in files.items()]
        commit = hashlib.sha1(repr((len(commits), contents)).encode()).hexdigest()
        commits[commit] = files
        return commit

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a client may hang up at any time
            super().handle_error(request, client_address)


class Request(BaseHTTPRequestHandler):
    server: Hub
    file_name: str | None  # None in a request to the API

    def do_GET(self) -> None:
        path = unquote(urlsplit(self.path).path)
        match = API_PATH.fullmatch(path) or FILE_PATH.fullmatch(path)
        if match is None:
            return self.refuse(404)
        self.file_name = match.groupdict().get("name")
        commits = self.server.commits.get(match["model"])
        if commits is None:
            return self.refuse(401, "RepoNotFound")
        self.commit = list(commits)[-1] if match["revision"] in (None, "main") else match["revision"]
        if self.commit not in commits:
            return self.refuse(404, "RevisionNotFound")
        self.files = commits[self.commit]
        if self.server.intercept(self):
            return None
        if self.file_name is not None:
            return self.send_file()
        if match["route"] == "tree":
            return self.send_json([file.describe(name) for name, file in self.files.items()])
        siblings = [{"rfilename": name} for name in self.files]
        return self.send_json({"id": match["model"], "sha": self.commit, "siblings": siblings})

    do_HEAD = do_GET

    def refuse(self, status: int, error_code: str = "") -> None:
        self._send_head(status, {"X-Error-Code": error_code, "Content-Length": 0})

    def send_json(self, value: object) -> None:
        body = json.dumps(value).encode()
        self._send_head(200, {"Content-Type": "application/json", "Content-Length": len(body)})
        self.wfile.write(body)

    def send_file(self, at_most: int | None = None) -> None:
        """Sends the file, or the range that was asked for. With `at_most`, the body ends early."""
        file = self.files.get(self.file_name or "")
        if file is None:
            return self.refuse(404, "EntryNotFound")
        headers: dict[str, object] = {"X-Repo-Commit": self.commit, "ETag": f'"{file.lfs_id or file.git_id}"'}
        start, end = 0, file.size
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(wanted[1]), min(end, int(wanted[2] or end) + 1)
            if start >= end:
                return self.refuse(416)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{file.size}"
        self._send_head(206 if wanted else 200, headers | {"Accept-Ranges": "bytes", "Content-Length": end - start})
        if self.command == "GET":
            self.server.fetched.append(self.file_name or "")
            count = end - start if at_most is None else min(end - start, at_most)
            if count:
                with file.path.open("rb") as content:
                    self.connection.sendfile(content, start, count)
        return None

    def _send_head(self, status: int, headers: dict[str, object]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""


@contextmanager
def serve_hub(folder: Path, home: Path) -> Iterator[Hub]:
    """Serves `folder` as the model `hub.model`. A client with `hub.environment` keeps its cache under `home`."""
    with Hub(home) as hub:
        hub.commit(folder)
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
