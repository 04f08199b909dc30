"""The report's text, charts, search and map, mostly in a real browser."""

import math
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
import synthetic_models
from browser import collect_page_errors
from playwright.sync_api import expect
from synthetic_sessions import generate_topic_sessions

import trailvec
from trailvec.model.evidence import evidence
from trailvec.model.finalization import finalize_model
from trailvec.model.metadata import EvaluationReport, MetricDifference, ModelMetadata
from trailvec.report import ComparisonContext, RegistryStatus, summaries, write_report
from trailvec.report.charts import build_noise_series
from trailvec.report.item_map import build_colour_groupings, project_to_2d
from trailvec.settings import Settings

HTML_INJECTION = '<img src=x onerror=alert(1)><a href="//x">y</a>'
LEDGER = {"rows": 1200, "events": 1000, "sessions": 90, "items": 130, "dropped": {"no_user": 150, "bot": 50}}
NOW = datetime(2025, 3, 1, tzinfo=UTC)
expect.set_options(timeout=30_000)


@pytest.fixture
def open_report(page, tmp_path):
    page_errors = collect_page_errors(page)

    def open_report(model, *context):
        path = tmp_path / "report.html"
        write_report(model, path, *context)
        page.goto(path.as_uri())
        return page

    yield open_report
    assert page_errors == []


@pytest.fixture(scope="module")
def trained_model():
    return trailvec.fit(generate_topic_sessions(1500, topics=6), task="together", dim=8, epochs=3, threads=1)


def build_audit(text):
    entries = [{"item": item, "label": text} for item in "abc"]
    statistics = {"filled": 1, "distinct": 40, "rare": 0.125, "dead": None, "reach": 1, "catalog": None}
    return {
        "lists": 50,
        "figures": statistics,
        "champion": 1,
        "champion_figures": statistics | {"rare": 0},
        "widespread": [entries[0] | {"share": 0.9, "champion_share": 0.02}],
        "pairs": [{"item": text, "neighbour": "b", "required": False, "rank": 3}],
        "changed_lists": [entries[0] | {"shared": 1, "lists": {"new": entries[:2], "old": entries[1:]}}],
    }


def get_listed_labels(report, name):
    return report.locator(f"#{name} li bdi").all_inner_texts()


def get_map_view(report):
    return report.evaluate(
        "[getElement('map').layout.xaxis.range, getElement('map').layout.yaxis.range].flat()"
    )


def test_a_rejected_version_shows_every_section_and_fits_a_phone(open_report, trained_model):
    record = {
        "model_version": 2,
        "ledger": LEDGER | {"notes": ["Times have no zone."]},
        "notes": ["The task is together."],
        "gate": {"status": "rejected", "reasons": ["Lists: one item is everywhere."]},
        "alignment": {"neighbour_churn": 0.4},
        "audit": build_audit("Mug"),
    }
    previous = ModelMetadata(model_version=1, settings={"dim": 64}, ledger=LEDGER | {"events": 900})
    registry_status = RegistryStatus(NOW, 1, "rejected", "Rejected in favour of version 1.", previous)
    report = open_report(synthetic_models.with_metadata(trained_model, **record), registry_status)
    first, second, third = report.locator(".summary").all_inner_texts()
    assert "Version 2 was rejected" in first
    assert "On 2025-03-01 at 00:00 UTC, version 1 was the champion" in first
    assert report.locator(".summary.good").count() == 0
    expect(report.locator("section").last).to_contain_text("trailvec promote 2")
    expect(report.locator("#status")).to_contain_text("one item is everywhere")
    assert "40% of the similar items differ from version 1's" in second
    assert report.locator(".change mark small").all_inner_texts() == ["a", "c"]
    assert "Setting dim\t8\t64" in report.locator("#inputs").inner_text()
    assert "rare items\t12.5%\t0.0%" in report.locator("#audit").inner_text()
    assert "90.0%\t2.0%" in report.locator("#exposures").inner_text()
    expect(report.locator("#pairs")).to_contain_text("Fails: Mug must never list b. It is at rank 3.")
    rankers = trained_model.metadata.report.rankers
    assert f"{rankers['model']['hit_rate_at_20']:.1%} of the time" in third
    assert (
        report.locator("#scores tbody tr").count() == report.locator("#hits .point").count() == len(rankers)
    )
    assert report.locator("#funnel td").all_inner_texts() == ["1,200", "150", "50", "1,000"]
    for text in ("neither a user nor a session id", "10 were never paired", "no zone", "task is together"):
        expect(report.locator("main")).to_contain_text(text)
    loss, untrained = report.evaluate("getElement('loss').data.map((line) => line.y)")
    assert max(loss) < untrained[0] == pytest.approx(6 * math.log(2))

    item = trained_model.items[0]
    for relation in (None, "substitute", "complement"):
        assert get_listed_labels(report, relation or "similar") == synthetic_models.get_ids(
            trained_model.similar(item, relation=relation)
        )
    (together,), _ = evidence(trained_model, [item], get_listed_labels(report, "similar")[:1])
    expect(report.locator("#similar li").first).to_contain_text(f"together in {together:.0f} sessions")

    report.set_viewport_size({"width": 390, "height": 800})
    report.locator("summary").evaluate_all("(all) => all.forEach((element) => element.click())")
    report.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    chart, table = (report.locator(element).bounding_box() for element in ("#hits svg >> nth=0", "#scores"))
    assert chart["y"] + chart["height"] <= table["y"] + 1
    assert max(name.bounding_box()["height"] for name in report.locator("#scores tbody th").all()) < 60


@pytest.mark.parametrize(
    ("status", "champion", "headline"),
    [
        ("promoted", 2, "On 2025-03-01 at 00:00 UTC, version 2 was the champion."),
        ("promoted", 1, "Version 2 was promoted, and later replaced."),
        ("rejected", 2, "On 2025-03-01 at 00:00 UTC, version 2 was the champion."),
        ("held", 1, "Version 2 passed the gate, but another version was pinned."),
        ("superseded", 1, "Version 2 was superseded"),
        ("rejected", None, "Version 2 was rejected"),
    ],
)
def test_the_status_summary_says_whether_a_version_was_the_champion(status, champion, headline):
    summary = summaries.summarize_status(
        ModelMetadata(model_version=2), RegistryStatus(NOW, champion, status, None, None)
    )
    assert summary.headline.startswith(headline)
    unread = summaries.summarize_status(ModelMetadata(model_version=2, gate={"status": status}), None)
    assert "cannot name the champion" in unread.detail


@pytest.mark.parametrize(
    ("low", "high", "start"), [(1, 2, "Yes."), (-2, -1, "No."), (-1, 1, "They were about")]
)
def test_only_a_significant_difference_is_called_better(trained_model, low, high, start):
    report, difference = (
        trained_model.metadata.report,
        MetricDifference(metric="hit_rate_at_20", difference=0.1, low=low, high=high),
    )
    assert summaries.summarize_quality(
        report.with_changes(differences={report.best_baseline: difference})
    ).headline.startswith(start)


def test_search_matches_plurals_and_accents_and_keeps_the_focus_and_the_url(open_report):
    labels = ["Crème brûlée dish", "Cherry box", "Paper knives", *(f"Mug {row}" for row in range(120))]
    items = [f"#{row} é" for row in range(123)]
    report = open_report(
        synthetic_models.build_model(
            items, synthetic_models.generate_clustered_vectors(123, 8, 5), labels=labels
        )
    )
    search, selected_label = report.locator("#search"), report.locator("#selected bdi")
    for text, label in {"CREME dishes": 0, "knife": 2, "mug 11": 14, "boxes cherries": 1}.items():
        search.fill(text)
        expect(selected_label).to_have_text(labels[label])
    search.press("Enter")
    expect(search).to_be_focused()
    search.fill("piano")
    expect(report.locator("#result")).to_be_hidden()
    search.fill("mugs")
    expect(report.locator("#match-count")).to_have_text("120 found, of which 50 are shown")
    report.get_by_role("button", name="Show the other 70").press("Enter")
    expect(report.locator("#matches button")).to_have_count(120)
    report.keyboard.press("ArrowDown")
    report.keyboard.press("Enter")
    expect(selected_label).to_have_text("Mug 51")
    neighbour = get_listed_labels(report, "similar")[0]
    report.locator("#similar button").first.press("Enter")
    expect(report.locator("#selected")).to_be_focused()
    report.reload()
    expect(selected_label).to_have_text(neighbour)
    report.go_back()
    expect(selected_label).to_have_text("Mug 51")


def test_typed_search_survives_reload_and_back_and_an_unknown_id_shows_no_item(open_report):
    labels = ["Mug", "Smørrebrød board", "Łódź bœuf pot", "Chef\u2019s knife"]
    report = open_report(synthetic_models.build_model(list("abcd"), np.eye(4), labels=labels))
    search, selected_label = report.locator("#search"), report.locator("#selected bdi")
    for text, label in zip(("smorrebrod", "lodz boeuf", "chef's"), labels[1:], strict=True):
        search.clear()
        search.press_sequentially(text)
        expect(selected_label).to_have_text(label)
    report.reload()
    expect(selected_label).to_have_text(labels[-1])
    report.go_back()
    expect(selected_label).to_have_text("Mug")
    report.evaluate("location.hash = '#item=missing'")
    expect(report.locator("#match-count")).to_have_text("This page has no item missing.")
    expect(report.locator("#result")).to_be_hidden()


def test_the_map_zooms_pans_and_opens_what_is_clicked(open_report, catalog_model):
    report = open_report(catalog_model)
    selected_label, item_map = report.locator("#selected bdi"), report.locator("#map")
    assert sorted(report.locator("#legend button").all_inner_texts()) == sorted(synthetic_models.CATEGORIES)
    for index in (1, 2, 3):
        label = item_map.locator(".annotation-text-g").nth(index)
        text = label.text_content()
        label.click()
        expect(selected_label).to_have_text(text)

    full_view = get_map_view(report)
    item_map.press("+")
    left, right, *_ = get_map_view(report)
    assert full_view[0] < left < right < full_view[1]
    item_map.press("ArrowRight")
    assert get_map_view(report)[0] > left
    item_map.press("Home")
    assert get_map_view(report) == full_view
    item_map.hover(position={"x": 2, "y": 2})
    report.mouse.wheel(0, -200)
    report.wait_for_function(
        "(span) => -getElement('map').layout.xaxis.range.reduce((a, b) => a - b) < span", arg=1.05
    )

    report.get_by_role("button", name="tents", exact=True).click()
    item_map.press("Enter")
    expect(selected_label).to_contain_text("tents")
    report.get_by_role("button", name="Selected item").click()
    item_map.press("Home")
    # A label lies above its dot and may cover another, so take the lowest dot.
    heights, names = item_map.evaluate("(map) => [map.data[0].y, map.data[0].text]")
    lowest_index = int(np.argmin(heights))
    box = item_map.locator(".trace").first.locator(".point").nth(lowest_index).bounding_box()
    report.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(selected_label).to_have_text(names[lowest_index])


def test_users_text_stays_text(open_report, trained_model):
    catalog = pa.table(
        {"id": synthetic_models.SPECIAL_IDS, f"category{HTML_INJECTION}": [HTML_INJECTION, *"ababababab"]}
    )
    model = finalize_model(synthetic_models.build_special_ids_model(), Settings(), catalog)
    rankers = trained_model.metadata.report.rankers
    difference = trained_model.metadata.report.differences["popularity"]
    evaluation = trained_model.metadata.report.with_changes(
        rankers={HTML_INJECTION: rankers["model"], f"{HTML_INJECTION}2": rankers["vectors"]},
        differences={f"{HTML_INJECTION}2": difference},
        best_baseline=f"{HTML_INJECTION}2",
        similar=None,
    )
    record = {
        "settings": {"name": HTML_INJECTION},
        "notes": [HTML_INJECTION],
        "gate": {"reasons": [HTML_INJECTION]},
        "audit": build_audit(HTML_INJECTION),
    }
    other = synthetic_models.build_model([HTML_INJECTION, "7", "007"], np.eye(3))
    comparison = ComparisonContext(
        (HTML_INJECTION, f"{HTML_INJECTION}2"), other, evaluation, HTML_INJECTION, is_external=False
    )
    report = open_report(
        synthetic_models.with_metadata(model, **record),
        RegistryStatus(NOW, 1, HTML_INJECTION, HTML_INJECTION, None),
        comparison,
    )
    report.locator("#search").fill("onerror")
    assert "</script><img src=x" in report.locator("#selected").inner_text()
    assert get_listed_labels(report, "other") == [HTML_INJECTION, "=SUM(A1)"]
    for selector in ("h1", "#legend", "#hits"):
        expect(report.locator(selector)).to_contain_text(HTML_INJECTION)
    assert report.locator("img, a").count() == 0


@pytest.mark.parametrize(("items", "dim"), [(1, 1), (3, 8)])
def test_the_smallest_models_have_a_report(open_report, items, dim):
    record = {
        "loss": [1.5],
        "noise_exponent": -1000.0,
        "evaluation": EvaluationReport.from_skip_reason("too few cases"),
    }
    report = open_report(
        synthetic_models.with_metadata(
            synthetic_models.build_model(list("abc")[:items], np.ones((items, dim))), **record
        )
    )
    assert len(get_listed_labels(report, "similar")) == items - 1
    expect(report.locator("#verdict")).to_contain_text("too few cases")
    assert "NaN" not in report.locator("main").inner_html()


def test_a_large_catalogue_with_long_labels_stays_under_10_mb(tmp_path):
    items = [f"{row}{'<' * 150}" for row in range(8000)]
    write_report(
        synthetic_models.build_model(
            items, synthetic_models.generate_clustered_vectors(8000, 8, 50), labels=items
        ),
        tmp_path / "r.html",
    )
    assert 6e6 < (tmp_path / "r.html").stat().st_size < 10e6


def test_the_map_keeps_clusters_together_and_their_points_apart():
    points = project_to_2d(synthetic_models.generate_clustered_vectors(600, 32, 20))
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    assert np.mean(distances.argsort(axis=1)[:, 1:6] % 20 == np.arange(600)[:, None] % 20) > 0.9
    assert np.median(np.sort(distances, axis=1)[:, 1]) > 0.004


def test_a_category_colours_the_map_before_any_other_attribute_and_a_price_never(plain_model):
    rows = np.arange(120)
    catalog = pa.table({"id": plain_model.items, "price": rows / 4, "size": rows % 9, "Department": rows % 3})
    groupings = build_colour_groupings(
        finalize_model(replace(plain_model), Settings(), catalog).retriever, rows
    )
    assert [grouping.name for grouping in groupings] == ["Department", "size", "popularity"]
    assert [groupings[0].groups[code] for code in groupings[0].codes] == [str(row % 3) for row in rows]


def test_the_noise_line_follows_the_exponent():
    same, flat, opposite = (
        build_noise_series(np.array([1000, 100, 10]), exponent) for exponent in (1, 0, -1)
    )
    assert same["noise"] == same["events"] == pytest.approx([1000 / 1110, 100 / 1110, 10 / 1110])
    assert flat["noise"] == pytest.approx([1 / 3] * 3)
    assert opposite["noise"] == pytest.approx(opposite["events"][::-1])
