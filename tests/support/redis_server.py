"""Fixtures for a real Redis or Valkey server on loopback."""

import shutil
import subprocess
from contextlib import suppress

import pytest
from commands import wait_until
from requirements import skip_or_fail
lazy import redis

from trailvec.utils.ports import find_free_port


class RedisServer:
    """A server process that keeps its port and its append-only file across restarts."""

    def __init__(self, directory):
        self._program = shutil.which("redis-server") or shutil.which("valkey-server")
        if not self._program:
            skip_or_fail("Neither redis-server nor valkey-server is installed")
        self._directory = directory
        self._port = find_free_port(0, 0)
        self.url = f"redis://127.0.0.1:{self._port}/0"
        self.client = redis.Redis.from_url(self.url)
        self.process = None

    def start_process(self):
        """Start the server, and wait until it has loaded its data."""
        options = ["--bind", "127.0.0.1", "--port", str(self._port), "--save", "", "--appendonly", "yes"]
        self.process = subprocess.Popen(
            [self._program, *options], cwd=self._directory, stdout=subprocess.DEVNULL
        )
        wait_until(self._is_ready)

    def kill_process(self):
        self.process.kill()
        self.process.wait()

    def _is_ready(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()


@pytest.fixture
def redis_server(tmp_path_factory):
    """A running, empty RedisServer."""
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    server.start_process()
    yield server
    server.client.close()
    server.kill_process()


@pytest.fixture(params=["sqlite", "redis"])
def state_settings(request, tmp_path):
    """The settings that locate an empty state store, for each backend."""
    settings = {"store": tmp_path / "store"}
    if request.param == "redis":
        settings["state_url"] = request.getfixturevalue("redis_server").url
    return settings
