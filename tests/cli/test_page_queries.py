"""The commands trending and rank, and the flags for paging, fields and reasons."""

import json
from pathlib import Path

from commands import run_command, run_json_command
from synthetic_models import get_ids


def test_trending_matches_the_model(model_directory, catalog_model):
    flags = ["--where", "category=tents", "-k", 3, "--offset", 2, "--fields", "label,colour", "--reasons"]
    records = run_json_command("trending", *flags, "--model", model_directory)
    expected = catalog_model.get_trending(
        3, where="category=tents", offset=2, fields=["label", "colour"], reasons=True
    )
    assert get_ids(expected) == ["tents-16", "tents-22", "tents-28"]
    assert records == [result.to_dict() | {"label": result.fields["label"]} for result in expected]
    text = run_command("trending", *flags, "--model", model_directory)
    assert 'tents-16  Fine tents no. 16  colour=["green"]  (a recent best seller)' in text


def test_rank_orders_a_file_of_candidates(model_directory):
    Path("search.txt").write_text("x\ntents-4\nboots-6\n")
    records = run_json_command("rank", "boots-0", "--candidates", "search.txt", "--model", model_directory)
    sources = [(record["item"], record["source"]) for record in records]
    assert sources == [("boots-6", "learned"), ("tents-4", "learned"), ("x", "unknown")]


def test_unknown_id_fails_only_its_query_of_a_batch(model_directory):
    output = run_command("similar", "nothing", "boots-0", "--json", "--model", model_directory, status=2)
    failed, succeeded = json.loads(output)
    assert "Unknown item 'nothing'" in failed["error"]
    assert (len(failed["results"]), len(succeeded["results"]), "error" in succeeded) == (0, 10, False)
