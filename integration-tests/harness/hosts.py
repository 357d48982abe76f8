"""Simulates machines that can reach each other and nothing else, with Linux namespaces."""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from harness.server import TIMEOUT, isolated_environment

ADMIN_KEY = "admin-key-of-the-hosts"
API_KEY = "api-key-of-the-hosts"
_RELAY = [sys.executable, "-P", Path(__file__).with_name("relay.py")]
_FOREIGN_VARIABLES = re.compile(r"RAY_|KUBERNETES_|(LORABAY|VLLM)_.*KEY|.*_proxy$", re.IGNORECASE)
# The first process of a PID namespace takes all others with it, and this one ends with its stdin.
_INIT = """
set -e
ip link set lo up
hostname "$1"
echo "127.0.0.1 localhost $1" > "$2/hosts"
echo "nameserver 127.0.0.1" > "$2/resolv.conf"
for file in hosts resolv.conf; do [ ! -e /etc/$file ] || mount --bind "$2/$file" /etc/$file; done
mount --bind "$2" "$3"
mount -t tmpfs tmpfs "$(dirname "$2")"
echo ready
cat
"""
UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]


@contextmanager
def hosts(*addresses):
    """Yields one host, or two with a link between them, and afterwards ends all their processes."""
    with ExitStack() as cleanup:
        # Socket paths would be too long within pytest's directory.
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        made = []
        for index, address in enumerate(addresses):
            made.append(Host(f"host{index}", address, root, *made))
            cleanup.callback(made[-1].power_off)
            # This keeps its network after `power_off`, or its peer would lose the link and address.
            cleanup.enter_context(made[-1].network_namespace.open())
        yield made


class Host:
    """Has its own network, processes and disk. Every host sees its own disk at `root/home`."""

    def __init__(self, name, address, root, peer=None):
        self.address = address
        self.home = root / "home"
        self.disk = root / "disks" / name  # The same directory, as the test sees it.
        self.home.mkdir(exist_ok=True)
        self.disk.mkdir(parents=True)
        self._sockets = root
        self._started = []
        # Peers share a user namespace, so that one can give the other its end of the link.
        unshare = [*peer.enter("--user"), *UNSHARE] if peer else [*UNSHARE, "--map-root-user"]
        self._unshare = subprocess.Popen(
            [*unshare, "sh", "-c", _INIT, "sh", name, self.disk, self.home],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._unshare.stdout.readline() == b"ready\n", "the namespaces could not be made"
        [self._init] = psutil.Process(self._unshare.pid).children()
        self.network_namespace = Path(f"/proc/{self._init.pid}/ns/net")
        if peer:
            self.ip(f"link add link0 type veth peer name link0 netns {peer._init.pid}")
            for host in (self, peer):
                host.ip("link set link0 addrgenmode none up")
                host.ip(f"address add {host.address}/24 dev link0")

    def enter(self, *namespaces):
        """Returns the prefix of a command that runs in these namespaces, by default in all."""
        everything = ("--user", "--net", "--mount", "--uts", "--pid", "env", f"-C{self.home}")
        target = f"--target={self._init.pid}"
        return ["nsenter", target, "--preserve-credentials", *(namespaces or everything)]

    def ip(self, arguments):
        output = self._network_command("ip", "-json", *arguments.split())
        return json.loads(output or "[]")

    def listening_sockets(self):
        """Returns a line for each TCP port, with its address and the id of its process."""
        return self._network_command("ss", "-Hltnp").splitlines()

    def _network_command(self, *command):
        return subprocess.check_output([*self.enter("--user", "--net"), *command], text=True)

    def assert_isolated(self):
        """Fails unless the host has only loopback and its link, and no route beyond them."""
        assert os.readlink(self.network_namespace) != os.readlink("/proc/self/ns/net")
        for link in self.ip("address show up"):
            assert link.get("ifname") in (None, "lo", "link0"), f"it has the link {link}"
            for entry in link.get("addr_info", []):
                assert entry["local"] in ("127.0.0.1", "::1", self.address), f"it has {entry}"
        for route in self.ip("route show table all"):
            assert route["dst"] != "default" and "gateway" not in route, f"it has the route {route}"

    def start(self, command, **options):
        """Starts a command, which ends with the host at the latest."""
        process = subprocess.Popen([*self.enter(), *map(str, command)], **options)
        self._started.append(process)
        return process

    def run(self, command, **variables):
        """Runs a command to its end in a private HOME, and returns its output."""
        inherited = isolated_environment(**variables).items()
        environment = {
            **{name: value for name, value in inherited if not _FOREIGN_VARIABLES.match(name)},
            **dict.fromkeys(("HOME", "TMPDIR", "XDG_DATA_HOME", "XDG_CACHE_HOME"), str(self.home)),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "LORABAY_ADMIN_KEY": ADMIN_KEY,
            "LORABAY_API_KEY": API_KEY,
            **variables,
        }
        # Not a pipe, which the command's daemons would keep open.
        with tempfile.NamedTemporaryFile(dir=self.disk, suffix=".out", delete=False) as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            status = self.start(command, env=environment, **streams).wait(TIMEOUT)
        output = Path(file.name).read_text()
        assert status == 0, f"{command}\n{output}"
        return output

    def relay(self, address):
        """Returns the path of a Unix socket whose connections go to `address`, from this host."""
        path = self._sockets / address
        if not path.exists():
            relay = self.start([*_RELAY, path], stdout=subprocess.PIPE)
            with relay.stdout:
                assert relay.stdout.readline() == b"ready\n"
        return str(path)

    def processes(self, word=""):
        """Returns the running processes that have `word` in their command line."""
        namespace = os.readlink(f"/proc/{self._init.pid}/ns/pid")
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_inside = os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
                if is_inside and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def power_off(self):
        """Kills all of its processes at once."""
        self._unshare.stdin.close()
        self._unshare.stdout.close()
        for process in [*self._started, self._unshare]:
            process.wait()
