"""A fake Hugging Face Hub, with the routes that list and download files."""

import hashlib
import json
import re
import threading
from collections import Counter, defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

_PATH = re.compile(r"(?:/api/models)?/(.+?)/(resolve|revision|tree)/([^/?]+)(?:/([^?]*))?")
_INFO = re.compile(r"(/api/models/[^/?]+/[^/?]+)(\?.*)?$")


def _hash(content):
    return hashlib.sha1(content).hexdigest()


class LocalServer:
    """Serves a handler class on loopback, for as long as the context lasts."""

    def __init__(self, handler):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self._server.owner = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class Hub(LocalServer):
    def __init__(self):
        super().__init__(_Handler)
        self.environment = {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0"}
        self.revisions = {}  # Maps (repository, branch or commit) to (commit, files).
        self.tokens = {}  # The token of each private repository, and None for a public one.
        self.downloads = Counter()  # Keyed by (repository, file).
        self.requests = Counter()  # Requests of any kind, keyed by repository.
        self.rate_limits = {}  # Repositories that answer 429, each with its Retry-After.
        self.outages = set()  # Repositories that answer 503.
        self.seen_tokens = set()
        # The faults of each repository's next weight downloads: an HTTP status, "cut" for a
        # truncated body, or an Event to wait for.
        self.faults = defaultdict(deque)

    def publish(self, repository, directory, revision="main", token=None):
        """Commits the files of a directory to a repository, and returns the repository's id."""
        paths = (path for path in directory.rglob("*") if path.is_file())
        files = {str(path.relative_to(directory)): path.read_bytes() for path in paths}
        commit = _hash(repr(files).encode())
        self.revisions[repository, revision] = (commit, files)
        self.revisions[repository, commit] = (commit, files)
        self.tokens[repository] = token
        return repository

    def hold(self, repository):
        """Blocks the repository's next weight download until the returned event is set."""
        event = threading.Event()
        self.faults[repository].append(event)
        return event


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.owner
        path = _PATH.match(_INFO.sub(r"\1/revision/main", self.path))
        if not path:
            return self._respond(404, {})
        repository, route, revision, name = map(unquote, path.groups(""))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        hub.seen_tokens.add(token)
        hub.requests[repository] += 1
        if repository in hub.rate_limits:
            return self._respond(429, {"Retry-After": hub.rate_limits[repository]})
        if repository in hub.outages:
            return self._respond(503, {})
        if repository not in hub.tokens or hub.tokens[repository] not in (None, token):
            return self._respond(401, {"X-Error-Code": "RepoNotFound"})
        if (repository, revision) not in hub.revisions:
            return self._respond(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repository, revision]
        if route != "resolve":
            tree = [
                {
                    "type": "file",
                    "path": file_name,
                    "size": len(file_content),
                    "oid": _hash(file_content),
                }
                for file_name, file_content in files.items()
            ]
            siblings = [
                {"rfilename": file["path"], "size": file["size"], "blobId": file["oid"]}
                for file in tree
            ]
            info = {"id": repository, "sha": commit, "siblings": siblings}
            body = tree if route == "tree" else info
            return self._respond(200, {}, json.dumps(body).encode())
        if name not in files:
            return self._respond(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

        content = files[name]
        fault = None
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_hash(content)}"'}
        if self.command == "GET":
            hub.downloads[repository, name] += 1
            if "adapter_model" in name and hub.faults[repository]:
                fault = hub.faults[repository].popleft()
        if isinstance(fault, int):
            return self._respond(fault, {"Retry-After": "0"})
        if isinstance(fault, threading.Event):
            fault.wait()
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        self._respond(206 if start else 200, headers, content[start:], is_truncated=fault == "cut")

    do_HEAD = do_GET

    def _respond(self, status, headers, content=b"", is_truncated=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if is_truncated else content)

    def log_message(self, *_):
        pass
