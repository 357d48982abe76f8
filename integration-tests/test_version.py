"""Tests `lorabay --version`."""

from harness.server import lorabay


def test_the_command_has_the_servers_version(server):
    result = lorabay("--version")
    assert result.returncode == 0
    assert result.stdout == f"lorabay {server.http.get('/info').json()['version']}\n"
