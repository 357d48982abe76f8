"""Calls the servers and balancers that run on `harness.hosts`."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx

from harness.hosts import ADMIN_KEY
from harness.server import TIMEOUT, Server, wait_until


class Remote(Server):
    """An admin's client of one address, with those methods of `Server` that only use HTTP."""

    def __init__(self, host, address, prefix=""):
        self.url = f"http://{address}{prefix}"
        self.socket_path = host.relay(address)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.Client(
            transport=httpx.HTTPTransport(uds=self.socket_path, limits=limits),
            base_url=self.url,
            headers={"Authorization": f"Bearer {ADMIN_KEY}"},
            timeout=TIMEOUT,
        )

    def open_requests(self):
        """Returns the number of sequences that are queued or running."""
        status = self.status()
        queues = [status["base"], *status["adapters"]]
        return sum(queue["queued"] + queue["running"] for queue in queues)

    def wait_for_replicas(self, count):
        """Waits until that many different replicas have answered, and returns their ids."""
        seen = set()

        def have_answered():
            with suppress(httpx.TransportError):
                response = self.http.get("/health")
                if response.is_success:
                    seen.add(response.headers["x-lorabay-replica"])
            return len(seen) >= count

        wait_until(have_answered, f"{count} replicas answer", interval=0.2)
        return seen

    @contextmanager
    def paused(self):
        """Holds this key's requests, which keeps them open without using the CPU."""
        assert self.http.post("/pause").is_success
        try:
            yield
        finally:
            assert self.http.post("/resume").is_success

    @contextmanager
    def open_request(self, path, body):
        """Sends a request, and closes its connection at the end without reading the response."""
        headers = [
            f"POST {path} HTTP/1.1",
            "Host: localhost",
            f"Authorization: {self.http.headers['Authorization']}",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
        ]
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self.socket_path)
            connection.sendall("\r\n".join([*headers, "", body]).encode())
            yield


def replica_of(response):
    """Returns the id of the replica that gave a successful response."""
    assert response.status_code == 200, response.text
    return response.headers["x-lorabay-replica"]


@contextmanager
def steady_traffic(client, adapter):
    """Sends requests one by one from before the block until after it, and yields the responses."""
    responses = [client.try_generate("a fox", adapter)]
    has_ended = threading.Event()

    def send():
        while not has_ended.wait(0.05):
            responses.append(client.try_generate("a fox", adapter))
        responses.append(client.try_generate("a fox", adapter))

    with ThreadPoolExecutor(1) as pool:
        sender = pool.submit(send)
        try:
            yield responses
        finally:
            has_ended.set()
        sender.result()
