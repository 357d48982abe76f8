"""A proxy between one replica and S3, which fails as a network or a lesser store does."""

import http.client
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from harness.hub import LocalServer

CONDITIONS = ("If-Match", "If-None-Match")


def make_certificate(path):
    """Writes a self-signed certificate for loopback, and its key beside it."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    outputs = ["-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run([*command.split(), *outputs], check=True, capture_output=True)
    return path


class _Handler(BaseHTTPRequestHandler):
    def forward(self):
        proxy = self.server.owner
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.on_request(self.path)
        proxy.is_answering.wait()
        if proxy.is_cut_off:
            return
        headers = dict(self.headers)
        if proxy.ignored_condition in self.headers:
            # The signature covers the condition, so the proxy answers in S3's place.
            return self.answer(200, {"ETag": '"ignored"'}, b"")
        connection = http.client.HTTPConnection(urlsplit(proxy.target).netloc)
        connection.request(self.command, self.path, body, headers)
        response = connection.getresponse()
        content = response.read()
        connection.close()
        is_conditional = any(name in self.headers for name in CONDITIONS)
        is_record = self.path.endswith(".json") and self.path.count("/") == 3
        if self.command == "PUT" and is_conditional and is_record and proxy.after_record_writes:
            if status := proxy.after_record_writes.pop(0)():
                self.answer(status, {}, b"<Error><Code>InternalError</Code></Error>")
            return
        self.answer(response.status, dict(response.getheaders()), content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def answer(self, status, headers, content):
        self.send_response_only(status)
        headers.pop("Transfer-Encoding", None)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


class S3Proxy(LocalServer):
    def __init__(self, target, certificate=None):
        super().__init__(_Handler)
        # Beyond the default backlog of 5, a connection waits so long that S3 counts as down.
        self._server.socket.listen(128)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
            self.url = self.url.replace("http:", "https:")
        # A client that has given up is no error.
        self._server.handle_error = lambda *_: None
        self.target = target
        self.environment = {"AWS_ENDPOINT_URL": self.url}
        # This is called with each request's path, before it is forwarded.
        self.on_request = lambda path: None
        # While this is cleared, requests hang.
        self.is_answering = threading.Event()
        self.is_answering.set()
        # While this is true, connections are closed without an answer.
        self.is_cut_off = False
        # The header of a condition that is never enforced.
        self.ignored_condition = ""
        # Each function runs once S3 has handled a record's write, whose answer is then lost. It may
        # return a status to send in its place.
        self.after_record_writes = []
