"""The settings notify and publish, against servers on loopback."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from commands import (
    FAST_FLAGS,
    FAST_SETTINGS,
    add_foreign_prefix,
    get_day,
    rewrite_day,
    run_command,
    run_json_command,
    train,
)
from leaks import assert_not_in_files
from synthetic_models import get_ids
lazy import fsspec
lazy import psycopg
lazy import s3fs
lazy from moto.server import ThreadedMotoServer

import trailvec
from trailvec.flows.orchestration import connect_prefect
from trailvec.pipeline import publishing
from trailvec.settings import parse_settings
lazy from trailvec.flows import schedule

UNRELATED_CSV = "sku,price\n"
"""The content of a file that trailvec did not write, and so must not replace."""


class WebhookServer(ThreadingHTTPServer):
    """Records notifications and uploads.

    Attributes:
        url: The webhook's URL, which contains a secret.
        pending_statuses: The HTTP statuses of the next responses. Later responses have status 200.
        messages: The text of each accepted POST.
        uploads: The body of each accepted PUT, by path.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), WebhookHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/services/S3CRET"
        self.pending_statuses = []
        self.messages = []
        self.uploads = {}

    def pop_status(self):
        return self.pending_statuses.pop(0) if self.pending_statuses else 200


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.pop_status()
        if status == 200:
            self.server.messages.append(json.loads(body)["text"])
        self.send_status(status)

    def do_PUT(self):
        content_length = self.headers["Content-Length"]
        body = self.rfile.read(int(content_length or 0))
        status = self.server.pop_status() if content_length else 411
        if status == 200:
            self.server.uploads[self.path] = body
        self.send_status(status)

    def send_status(self, status):
        self.send_response_only(status)
        self.end_headers()


@pytest.fixture
def webhook(monkeypatch):
    """A running WebhookServer. Deliveries are retried without delay."""
    monkeypatch.setattr(publishing, "_RETRY_DELAYS_SECONDS", (0, 0))
    with WebhookServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def run_scheduled_flow(log, config_text):
    """Run the deployment's flow with a settings file of this text, and return its final Prefect state."""
    Path("nightly.toml").write_text(config_text)
    with connect_prefect(parse_settings({}), "train"):
        return schedule.retrain(FAST_SETTINGS | {"log": log}, "nightly.toml", return_state=True)


@pytest.mark.real_flows
def test_webhook_receives_promotions_and_failures_and_its_url_is_not_stored(
    champion, webhook, prefect_store, caplog
):
    caplog.set_level(logging.INFO, "httpx")
    webhook.pending_statuses += [503, 429]
    train(cutoff=get_day(16), notify=webhook.url, notify_promotions=True)
    assert webhook.messages.pop().startswith(
        "trailvec items: version 2 is promoted.\nPromoted over version 1"
    )

    run_command("train", "log", "--where", "SENTINEL = 1", "--notify", webhook.url, status=2)
    (failure_message,) = webhook.messages
    assert "a run failed" in failure_message
    assert "SENTINEL" not in failure_message

    webhook.pending_statuses += [404]
    result = train(cutoff=get_day(16), notify=webhook.url, notify_promotions=True)
    assert result.promoted
    assert result.delivery_faults == ["Could not post to the webhook: it returned status 404."]
    assert "HTTP Request" in caplog.text
    assert "S3CRET" not in caplog.text
    assert_not_in_files(".trailvec", b"S3CRET")
    assert_not_in_files(prefect_store, b"S3CRET")


def test_webhook_receives_stale_feeds_and_rejections_but_no_promotion_by_default(champion, webhook):
    assert train(cutoff=get_day(16), notify=webhook.url).promoted
    assert not webhook.messages

    stale = train(cutoff=get_day(25), notify=webhook.url, name="new", evaluate=False)
    assert stale.promoted
    assert f"last event was at {get_day(21)}" in stale.stale
    assert stale.stale in webhook.messages.pop()

    rewrite_day(17, add_foreign_prefix)
    rejected = train(cutoff=get_day(18), notify=webhook.url)
    (message,) = webhook.messages
    assert "version 3 is rejected" in message
    assert rejected.reasons[0][:-1] in message
    assert_not_in_files(".trailvec", b"S3CRET")


def test_notification_escapes_channel_mentions(webhook):
    publishing.send_notification(parse_settings({"notify": webhook.url}), "<!channel> & co")
    assert webhook.messages == ["trailvec items: &lt;!channel&gt; &amp; co"]


@pytest.mark.real_flows
def test_failed_scheduled_run_notifies_once(daily_log, webhook):
    assert run_scheduled_flow("absent", f'notify = "{webhook.url}"').is_failed()
    (message,) = webhook.messages
    assert "Found no log file" in message


def assert_published(version_number, postgres_url):
    """Assert that out/, flat/top.csv, the memory file system and the table hold this version's top 3."""
    model = trailvec.load(version_number)
    item = model.items[0]
    expected = get_ids(model.similar(item, 3))
    assert json.loads(Path("out/version.json").read_text())["version"] == version_number
    assert len(pq.read_table("out/keys.parquet")) == len(model.items)
    neighbours = pq.read_table("out/neighbours.parquet", filters=[("item", "=", item)])
    assert neighbours["neighbour"].to_pylist() == expected
    assert len(Path("flat/top.csv").read_text().splitlines()) == 1 + 3 * len(model.items)
    remote_files = fsspec.filesystem("memory").cat("shop/lists/*")
    assert sorted(remote_files.values()) == sorted(path.read_bytes() for path in Path("out").iterdir())
    with psycopg.connect(postgres_url) as connection:
        rows = connection.execute("select neighbour from lists where item = %s order by rank", [item])
        assert [neighbour for (neighbour,) in rows] == expected


def test_exports_follow_the_champion_to_directories_files_and_tables(champion, postgres_url):
    table_url = postgres_url.replace("trailvec@", "trailvec:S3CRET@") + "#lists"
    destinations = ["out", "flat/top.csv", "memory://shop/lists", table_url]
    Path("trailvec.toml").write_text(f"publish = {json.dumps(destinations)}\npublish_k = 3")
    train_arguments = ["train", "log", *FAST_FLAGS, "--cutoff", get_day(17)]

    assert run_json_command(*train_arguments)["delivery_faults"] == []
    assert_published(2, postgres_url)
    run_command("rollback")
    assert_published(1, postgres_url)
    assert run_json_command(*train_arguments)["status"] == "held"
    assert_published(1, postgres_url)
    run_command("promote", 3)
    assert_published(3, postgres_url)

    Path("trailvec.toml").unlink()
    assert "may still hold another version" in run_command("rollback", status=4)
    run_command("promote", 3, "--publish", "")
    run_command("promote", 2)
    assert_not_in_files(".trailvec", b"S3CRET")


@pytest.fixture
def s3_file_system(monkeypatch):
    """A file system on a mock S3 server, at which the AWS environment variables point."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    host, port = server.get_host_and_port()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}:{port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    s3fs.S3FileSystem.clear_instance_cache()
    yield s3fs.S3FileSystem()
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


def test_exports_are_published_to_s3_repeatedly(champion, s3_file_system):
    s3_file_system.mkdir("shop")
    for _ in range(2):
        run_command("publish", "--publish", "s3://shop/lists", "--publish-tables", "neighbours.csv,input.npy")
    names = ["input.items.json", "input.npy", "neighbours.csv", "version.json"]
    assert s3_file_system.ls("shop/lists", refresh=True) == [f"shop/lists/{name}" for name in names]


def test_failed_delivery_is_reported_keeps_the_promotion_and_is_retried_by_the_next_run(champion, webhook):
    Path("out").write_text("a file, where a directory is needed")
    result = train(cutoff=get_day(16), publish="out", notify=webhook.url)
    assert result.promoted
    assert "Could not publish version 2 to out" in result.delivery_faults[0]
    assert result.delivery_faults[0] in webhook.messages[0]
    assert run_json_command("versions")[-1]["delivery_faults"]
    assert "Could not publish" in run_command("publish", "--publish", "out", status=2)
    assert "Version 1 is the champion again" in run_command("rollback", "--publish", "out", status=4)
    assert run_json_command("promote", 2, "--publish", "out", status=4)["champion"] == 2

    Path("out").unlink()
    run_command("pin")
    assert not train(cutoff=get_day(16), publish="out").delivery_faults
    assert json.loads(Path("out/version.json").read_text())["version"] == 2


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "log", *FAST_FLAGS, "--cutoff", get_day(16)],
        ["update", "log", "--cutoff", get_day(17)],
        ["refresh", "--min-events", 3],
        ["backfill", "log", *FAST_FLAGS, "--from", get_day(16), "--to", get_day(16)],
    ],
    ids=lambda arguments: arguments[0],
)
def test_failed_delivery_gives_exit_status_4(champion, arguments):
    Path("top.csv").write_text(UNRELATED_CSV)
    output = run_json_command(*arguments, "--publish", "top.csv", status=4)
    result = output[0] if arguments[0] == "backfill" else output
    (message,) = result["delivery_faults"]
    assert "Version 2 is the champion" in message
    assert "`trailvec publish`" in message
    assert Path("top.csv").read_text() == UNRELATED_CSV


@pytest.mark.real_flows
def test_failed_delivery_fails_a_scheduled_run_and_notifies_once(daily_log, webhook):
    Path("top.csv").write_text(UNRELATED_CSV)
    state = run_scheduled_flow("log", f'notify = "{webhook.url}"\npublish = "top.csv"\nevaluate = false')
    assert state.is_failed()
    assert state.name == "DeliveryFailed"
    assert "Version 1 is the champion" in state.message
    assert len(webhook.messages) == 1


def test_presigned_upload_sends_content_length_and_reports_the_status(champion, webhook, caplog):
    caplog.set_level(logging.INFO, "httpx")
    path = "/shop/top%20lists.csv?X-Amz-Credential=a%2Fb&X-Amz-Signature=S3CRET"
    url = f"http://127.0.0.1:{webhook.server_port}{path}"
    webhook.pending_statuses += [503]
    run_command("publish", "--publish", url)
    run_command("publish", "--publish", "top.csv")
    assert webhook.uploads == {path: Path("top.csv").read_bytes()}

    webhook.pending_statuses += [403]
    message = run_command("publish", "--publish", url, status=2)
    assert "returned status 403" in message
    assert "S3CRET" not in message + caplog.text
    assert_not_in_files(".trailvec", b"S3CRET")


@pytest.mark.parametrize(
    ("flag", "value", "setting_name"),
    [
        ("--notify", "slack", "notify"),
        ("--publish", "sqlite:///lists.db", "publish"),
        ("--publish-tables", "keys.csv", "publish_tables"),
    ],
)
def test_invalid_destination_is_rejected_before_training(flag, value, setting_name):
    assert setting_name in run_command("train", "log", flag, value, status=2)


def test_scheduled_analysis_posts_its_sentence_to_the_webhook(champion, webhook):
    Path("shown.csv").write_text("user,variant,item,time\na,control,x,2026-01-05\nb,treatment,x,2026-01-05\n")
    Path("orders.csv").write_text("user,item,time,price\nb,x,2026-01-06,5\n")
    settings = {"log": "orders.csv", "impressions": "shown.csv", "notify": webhook.url}
    state = schedule.analyze.fn(settings, {"revenue": "price", "target": []})
    assert state.message.startswith("More users are needed to decide: 1 of 2 have converted")
    assert webhook.messages == [f"trailvec items: experiment. {state.message}"]
