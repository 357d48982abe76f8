"""Runs a Ray cluster of two nodes that contacts nothing outside itself.

By default, Ray asks three clouds' metadata addresses, reports to its makers even that usage
statistics are off, and finds its own address by connecting a socket towards a public resolver.
The settings here prevent each of those, and the nodes have no route on which to try. Start no Ray
process in another way, and check the settings against Ray's source before you change its version.
"""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version

import yaml

from harness.hosts import hosts
from harness.remote import Remote

CHECKED_RAY_VERSION = "2.60.0"
HEAD_IP = "10.77.0.1"
WORKER_IP = "10.77.0.2"
START_HEAD = (
    'ray start --head --node-ip-address "$NODE_IP" '
    "--include-dashboard=false --object-store-memory 200000000"
)
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    # Otherwise Ray's agents look for their own address, even with --node-ip-address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # A node has room for one replica. For a TPU, Ray would ask the metadata address.
    "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 1, "GPU": 0, "TPU": 0}),
    # Other tests may fill the machine's memory, which is no reason to kill a replica.
    "RAY_memory_monitor_refresh_ms": "0",
}
# `ray start --address` needs RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1, so the second node is added as
# in `ray.cluster_utils`, Ray's own fixture for several nodes on one machine.
_START_WORKER = f"""
from ray._private.node import Node
from ray._private.parameter import RayParams

parameters = RayParams(
    gcs_address="{HEAD_IP}:6379",
    node_ip_address="{WORKER_IP}",
    include_dashboard=False,
    object_store_memory=200_000_000,
)
Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)
"""


@contextmanager
def ray_cluster():
    """Yields a `RayCluster` that is ready to `start`, and afterwards ends all of its processes."""
    with hosts(HEAD_IP, WORKER_IP) as nodes:
        yield RayCluster(*nodes)


class RayCluster:
    def __init__(self, head, worker):
        self.head = head
        self.worker = worker
        self.nodes = [head, worker]
        self.ingress = Remote(head, f"{HEAD_IP}:8000")
        # Variables for every process, such as those of an S3 server.
        self.variables = {}
        for node in self.nodes:
            # With this file, Ray does not ask which cloud it is in.
            (node.disk / "ray_bootstrap_config.yaml").write_text("{}")

    def start(self):
        self.run(["sh", "-c", START_HEAD])
        self.run([sys.executable, "-c", _START_WORKER], node=self.worker)

    def run(self, command, node=None):
        """Runs a command to its end, by default on the head, and returns its output."""
        node = node or self.head
        assert version("ray") == CHECKED_RAY_VERSION, "the settings were checked for another Ray"
        node.assert_isolated()
        assert (node.disk / "ray_bootstrap_config.yaml").read_text() == "{}"
        try:
            return node.run(command, **self._variables(node))
        except subprocess.TimeoutExpired as error:
            error.add_note("\n".join(re.findall(r"(?m)^.*(?:ERROR|Error).*", self.logs())[-30:]))
            raise

    def _variables(self, node):
        return self.variables | {
            **_SETTINGS,
            "NODE_IP": node.address,
            "RAY_ADDRESS": f"{HEAD_IP}:6379",
        }

    def deploy(self, config):
        """Submits a config of Ray Serve, and returns before it has taken effect."""
        (self.head.disk / "serve.yaml").write_text(yaml.safe_dump(config))
        self.run(["serve", "run", "--non-blocking", "serve.yaml"])

    def server_process(self, node):
        return next(iter(node.processes("lorabay.client.embedded")), None)

    def server(self, node):
        """Returns a direct client of the node's server, or None until that listens."""
        if process := self.server_process(node):
            for line in node.listening_sockets():
                if f"pid={process.pid}," in line:
                    return Remote(self.head, line.split()[3])
        return None

    def logs(self):
        """Returns what Ray and the servers have written to their logs, and commands' output."""
        patterns = ("ray/session_2*/logs/**/*", "*.out")
        paths = [path for node in self.nodes for each in patterns for path in node.disk.glob(each)]
        return "".join(path.read_text(errors="replace") for path in paths if path.is_file())
