"""A stand-in for the file and listing routes of the Hugging Face Hub."""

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
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class Hub(LocalServer):
    def __init__(self):
        super().__init__(_Handler)
        self.environment = {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0"}
        self.revisions = {}  # (repository, branch or commit) → (commit, files)
        self.tokens = {}  # of private repositories
        self.downloads = Counter()  # by (repository, file)
        self.requests = Counter()  # of any kind, by repository
        self.rate_limits = {}  # by repository, the Retry-After of a 429 to every request
        self.outages = set()  # the repositories for which every request gets 503
        self.seen_tokens = set()
        # By repository, what the next downloads of weights meet: a status, "cut", or an Event
        # to wait for.
        self.faults = defaultdict(deque)

    def publish(self, repository, folder, revision="main", token=None):
        paths = (path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = _hash(repr(files).encode())
        self.revisions[repository, revision] = self.revisions[repository, commit] = commit, files
        self.tokens[repository] = token
        return repository

    def hold(self, repository):
        """The next download of its weights waits until the event is set."""
        self.faults[repository].append(event := threading.Event())
        return event


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.owner
        if not (path := _PATH.match(_INFO.sub(r"\1/revision/main", self.path))):
            return self._reply(404, {})
        repository, route, revision, name = map(unquote, path.groups(""))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        hub.seen_tokens.add(token)
        hub.requests[repository] += 1
        if repository in hub.rate_limits:
            return self._reply(429, {"Retry-After": hub.rate_limits[repository]})
        if repository in hub.outages:
            return self._reply(503, {})
        if repository not in hub.tokens or hub.tokens[repository] not in (None, token):
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        if (repository, revision) not in hub.revisions:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repository, revision]
        if route != "resolve":
            tree = [
                {"type": "file", "path": n, "size": len(c), "oid": _hash(c)}
                for n, c in files.items()
            ]
            siblings = [
                {"rfilename": file["path"], "size": file["size"], "blobId": file["oid"]}
                for file in tree
            ]
            info = {"id": repository, "sha": commit, "siblings": siblings}
            answer = tree if route == "tree" else info
            return self._reply(200, {}, json.dumps(answer).encode())
        if name not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

        content, fault = files[name], None
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_hash(content)}"'}
        if self.command == "GET":
            hub.downloads[repository, name] += 1
            if "adapter_model" in name and hub.faults[repository]:
                fault = hub.faults[repository].popleft()
        if isinstance(fault, int):
            return self._reply(fault, {"Retry-After": "0"})
        if isinstance(fault, threading.Event):
            fault.wait()
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        self._reply(206 if start else 200, headers, content[start:], is_cut=fault == "cut")

    do_HEAD = do_GET

    def _reply(self, status, headers, content=b"", is_cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if is_cut else content)

    def log_message(self, *_):
        pass
