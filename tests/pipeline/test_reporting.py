"""The stored report and the report of `compare --report`, for registered versions."""

import json
import re
from pathlib import Path

from commands import (
    get_day,
    open_test_registry,
    rewrite_day,
    run_command,
    run_json_command,
    train,
    truncate_day,
)
from synthetic_models import get_ids

import trailvec


def read_visible_text(path):
    """Return a report's text without tags and scripts."""
    markup = Path(path).read_text(encoding="utf-8").partition("<script")[0]
    return " ".join(re.sub("<[^>]*>", " ", markup).split())


def read_explorer_data(path):
    """Return the JSON data that a report embeds."""
    return json.loads(re.search('id="data"[^>]*>([^<]*)', Path(path).read_text(encoding="utf-8"))[1])


def read_first_reference_list(path):
    """Return a comparison report's first item id, and the other model's list for that item."""
    data = read_explorer_data(path)
    return data["ids"][0], [data["ids"][index] for index in data["lists"]["other"]["indices"][0]]


def test_report_states_the_gate_decision_and_later_alias_changes(champion):
    rewrite_day(17, truncate_day)
    rejected = train(cutoff=get_day(19))
    with open_test_registry() as registry:
        stored_text = read_visible_text(registry.client.download_artifacts(rejected.run_id, "report.html"))
    for text in (
        "Version 2 was rejected",
        f"trailvec accept {get_day(17)}",
        "version 1 was the champion",
        str(get_day(17)),
        "Setting cutoff",
        "Audit",
    ):
        assert text in stored_text

    run_command("promote", 2)
    with open_test_registry() as registry:
        aliases = [registry.find_run(result.run_id).data.tags["alias"] for result in (champion, rejected)]
    assert aliases == ["", "champion"]
    run_command("report", "two.html")
    run_command("report", "one.html", "--model", 1)
    assert "It was then promoted manually" in read_visible_text("two.html")
    assert "version 2 was the champion" in read_visible_text("one.html")
    run_command("report", "copy.html", "--model", rejected.model_dir, "--store", "elsewhere")
    assert "cannot name the champion" in read_visible_text("copy.html")
    assert not Path("elsewhere").exists()

    assert run_json_command("compare", 2, 1, "--report", "both.html")["report"] == "both.html"
    assert "Differences from v1" in read_visible_text("both.html")
    item, reference_list = read_first_reference_list("both.html")
    assert reference_list == get_ids(trailvec.load(1).similar(item))


def test_compare_writes_a_report_with_an_external_table_on_either_side(champion):
    assert "two models" in run_command("compare", 1, "--report", "page.html", status=2)
    assert ".html" in run_command("compare", 1, 2, "--report", "log", status=2)
    run_command("export", "external.csv", "--no-blend")
    flags = ("--log", "log", "--since", get_day(16), "--max-cases", 100, "--report", "page.html")

    run_command("compare", 1, "external.csv", *flags)
    assert "version 1 was the champion" in read_visible_text("page.html")
    assert "The lists that changed most" in read_visible_text("page.html")
    item, reference_list = read_first_reference_list("page.html")
    assert reference_list == get_ids(trailvec.load(1).similar(item, blend=False))

    run_command("compare", "external.csv", 1, *flags)
    assert list(read_explorer_data("page.html")["lists"]) == ["similar", "other"]
    assert "Item map" not in read_visible_text("page.html")
