"""MLflow's servers: a shared tracking server, and the UI of a store."""

import re
import signal
from pathlib import Path

import httpx
import pytest
from commands import (
    FAST_SETTINGS,
    get_day,
    open_test_registry,
    run_command,
    run_json_command,
    start_process,
    train,
    wait_until,
)

import trailvec
from trailvec.flows.api import run_tuning
from trailvec.settings import parse_settings

NOISE_EXPONENTS = (0.75, 0.25, -0.5)
UI_MODEL_NAME = "shop"
TUNING_BUDGET_SECONDS = 2
"""Under counted_seconds, this allows trial 0 and one preview."""
PAGE_TIMEOUT_MS = 90_000


def test_stores_that_share_only_a_tracking_server_share_all_versions(
    daily_log, tracking_url, tracking_directory, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_url)
    first = train(cutoff=get_day(16), store="one")
    assert not list(tracking_directory.rglob("tokens.npy"))
    assert run_json_command("reproduce", "--store", "one")["identical"]
    assert "share_snapshots" in run_command("reproduce", "--store", "two", status=2)

    second = train(cutoff=get_day(18), store="two", warm_start=True, share_snapshots=True)
    assert (second.promoted, second.version) == (True, 2)
    assert second.metrics["gate_cases"] > 0
    assert trailvec.load(first.model_dir).digest() == trailvec.load(1, store="three").digest() == first.digest
    assert run_json_command("reproduce", 2, "--store", "three")["identical"]
    assert not list(Path().glob("*/mlflow.db"))

    for _ in range(2):
        train(store="one", evaluate=False)
    assert run_json_command("prune", "--keep", 0, "--store", "one")["deleted"] == [2, 1]
    with open_test_registry() as registry:
        artifact_directory = tracking_directory / "files" / registry.experiment_id
    assert len(list(artifact_directory.rglob("input_vectors.npy"))) == 2
    assert len(list(Path("one").glob("snapshots*/*"))) == 1


def get_origin(url):
    return re.match(r"http://[^/]+", url)[0]


def assert_comparison_columns_are_shown(page):
    for name in ("alias", "gate", "hit_rate_at_20", "trial_ndcg_at_20", "noise_exponent"):
        page.locator(".ag-header-cell").get_by_text(name, exact=True).wait_for()
    for text in ("champion", "challenger"):
        page.locator(".ag-cell").get_by_text(text, exact=True).first.wait_for()


def open_runs_table(page, url):
    page.goto(url)
    page.locator(".ag-header-cell", has_text="alias").first.wait_for()
    for close_button in page.locator("[data-component-id='mlflow.assistant.chat_panel.close']").all():
        close_button.click()
    assert_comparison_columns_are_shown(page)


def compare_versions(page):
    """Compare the runs of all versions, and return the text of the comparison page."""
    for row in page.locator(".ag-pinned-left-cols-container .ag-row", has_text=re.compile(r"v\d ")).all():
        row.locator("input[type=checkbox]").first.click()
    page.get_by_role("button", name="Compare", exact=True).click()
    page.locator(".axis-title", has_text="hit_rate_at_20").wait_for()
    assert page.locator(".axis-title").all_text_contents() == ["noise_exponent", "hit_rate_at_20"]
    page.get_by_text("Show diff only").first.click()
    return page.inner_text("body")


def assert_version_links_work(page, origin):
    """Follow the links in the champion's description to its files and its interactive report."""
    page.goto(f"{origin}/#/models/{UI_MODEL_NAME}/versions/1")
    page.get_by_role("link", name="This version's files").evaluate("link => location.href = link.href")
    page.get_by_text("input_vectors.npy").first.wait_for()
    page.go_back()
    page.get_by_role("link", name="Its report").evaluate("link => location.href = link.href")
    report = page.frame_locator("iframe")
    report.get_by_text("version 1 was the champion.").wait_for()
    report.locator("#search").fill("tents")
    report.locator("#matches button").nth(1).press("Enter")
    report.locator("#map .annotation", has_text="tent").first.wait_for()
    assert "together in" in report.locator("#similar").inner_text()
    assert report.locator("html").evaluate("root => root.scrollWidth <= root.clientWidth")


def test_both_uis_compare_challengers_and_trials_with_the_champion(
    daily_log, page, tracking_url, tracking_directory, counted_seconds, monkeypatch
):
    """The tracking server proxies the artifacts, and `trailvec ui` then serves that server's database."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_url)
    settings = {"name": UI_MODEL_NAME, "cutoff": get_day(16)}
    results = [
        train(noise_exponent=exponent, promote=exponent == NOISE_EXPONENTS[0], **settings)
        for exponent in NOISE_EXPONENTS
    ]
    run_tuning(["log"], parse_settings(FAST_SETTINGS | settings), TUNING_BUDGET_SECONDS, lambda _: None)
    page.set_default_timeout(PAGE_TIMEOUT_MS)
    page.set_viewport_size({"width": 1500, "height": 1200})
    # MLflow's assistant would probe this machine for language models.
    page.route(
        lambda url: not url.startswith("http://127.0.0.1:") or "/mlflow/assistant" in url,
        lambda route: route.abort(),
    )

    open_runs_table(page, run_json_command("ui", "--name", UI_MODEL_NAME)["url"])
    page.get_by_role("button", name="Override saved view").click()
    page.reload()
    assert_comparison_columns_are_shown(page)
    page.get_by_role("link", name=re.compile("^v1 promoted")).click()
    page.go_back()
    assert_comparison_columns_are_shown(page)
    assert_version_links_work(page, tracking_url)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tracking_directory}/mlflow.db")
    with start_process("ui", "--name", UI_MODEL_NAME, "--port", 0) as process:
        url = process.stderr.readline().split()[-1]
        open_runs_table(page, url)
        page.reload()
        assert_comparison_columns_are_shown(page)
        page.get_by_role("link", name="trial 0").wait_for()
        comparison_text = compare_versions(page)
        page.go_back()
        assert_comparison_columns_are_shown(page)
        page.goto(f"{get_origin(url)}/#/models/{UI_MODEL_NAME}")
        page.get_by_role("link", name="Version 3").wait_for()
        assert "Prompts" not in page.inner_text("body")

        alias_url = f"{get_origin(url)}/ajax-api/2.0/mlflow/registered-models/alias"
        alias = {"name": UI_MODEL_NAME, "alias": "champion", "version": "2"}
        assert httpx.post(alias_url, json=alias).status_code == 403
        assert page.request.post(alias_url, data=alias).ok
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    with pytest.raises(httpx.TransportError):
        wait_until(lambda: not httpx.get(get_origin(url)), timeout_seconds=10)
    for result, exponent in zip(results, NOISE_EXPONENTS, strict=True):
        assert f"HR {result.metrics['hit_rate_at_20']:.1%} noise_exponent={exponent}" in comparison_text
