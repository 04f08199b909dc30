"""Logs on a local HTTP server and a local S3 emulator, and the classification of network errors."""

import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import override

import pyarrow.parquet as pq
import pytest
from ingest_harness import to_csv
from sample_logs import SHOP_ROWS, SHOP_TABLE, to_parquet

from trailvec import DataError
from trailvec.ingest import compute_log_fingerprint
from trailvec.ingest.readers import remote
from trailvec.pipeline.retry import is_transient_error
from trailvec.settings import Settings


class LogRequestHandler(BaseHTTPRequestHandler):
    """Serves the shop log, without support for Range or HEAD, using up the server's `statuses` first."""

    def do_GET(self):
        self.server.request_count += 1
        self.send_response(self.server.statuses.pop() if self.server.statuses else 200)
        self.end_headers()
        self.wfile.write(to_parquet(SHOP_TABLE))

    @override
    def log_message(self, *arguments):
        pass


@pytest.fixture
def http_server(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS_SECONDS", (0, 0))
    with HTTPServer(("127.0.0.1", 0), LogRequestHandler) as server:
        server.statuses = []
        server.request_count = 0
        server.url = f"http://127.0.0.1:{server.server_port}/log.parquet?key=secret"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


def test_url_is_fetched_once_and_retried_after_a_transient_status(harness, clean_report, http_server):
    assert compute_log_fingerprint(http_server.url, Settings()) is None
    assert harness.ingest_log(http_server.url).digest == clean_report.digest
    assert http_server.request_count == 1
    http_server.statuses = [429, 503]
    assert harness.ingest_log(http_server.url).digest == clean_report.digest


@pytest.mark.parametrize(("status", "is_transient"), [(429, True), (503, True), (404, False), (403, False)])
def test_persistent_http_error_is_classified_and_redacted(harness, http_server, status, is_transient):
    http_server.statuses = [status] * 3
    with pytest.raises(DataError, match=str(status)) as error_info:
        harness.ingest_log(http_server.url)
    assert is_transient_error(error_info.value) is is_transient
    assert "secret" not in str(error_info.value)


@pytest.fixture
def connect_s3(monkeypatch):
    """A function that directs all S3 clients to a loopback port, and returns a new client."""
    s3fs = pytest.importorskip("s3fs")

    def connect_to_port(port):
        environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        s3fs.S3FileSystem.clear_instance_cache()
        return s3fs.S3FileSystem(skip_instance_cache=True)

    yield connect_to_port
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3_client(connect_s3):
    """A client of an empty S3 emulator."""
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield connect_s3(server.get_host_and_port()[1])
    finally:
        server.stop()


def test_s3_listing_is_refreshed_on_every_read(harness, clean_report, s3_client):
    s3_client.mkdir("logs")
    s3_client.pipe("logs/day/1.csv", to_csv(SHOP_ROWS[:40]).encode())
    original_fingerprint = compute_log_fingerprint("s3://logs/day", Settings())
    assert harness.ingest_log("s3://logs/day").rows == 40
    assert compute_log_fingerprint("s3://logs/day", Settings()) == original_fingerprint
    with s3_client.open("logs/day/2.parquet", "wb") as file:
        pq.write_table(SHOP_TABLE[40:], file)
    assert harness.ingest_log("s3://logs/day").digest == clean_report.digest
    assert harness.ingest_log("s3://logs/*/*").digest == clean_report.digest
    assert compute_log_fingerprint("s3://logs/day", Settings()) != original_fingerprint
    with pytest.raises(DataError, match="s3://logs/night") as error_info:
        harness.ingest_log("s3://logs/night")
    assert not is_transient_error(error_info.value)


def test_unreachable_s3_endpoint_is_a_transient_error(harness, connect_s3):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        connect_s3(non_listening_socket.getsockname()[1])
        with pytest.raises(DataError, match="Cannot read s3://logs/day") as error_info:
            harness.ingest_log("s3://logs/day")
    assert is_transient_error(error_info.value)
