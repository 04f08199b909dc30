"""JSON Lines files and JSON arrays keep their ids and line numbers."""

import json

import pytest

from trailvec import DataError
from trailvec.ingest.readers import json_lines


def test_ids_keep_their_digits_and_invalid_lines_are_counted(harness):
    literals = ["7.0", '"7.0"', "123456789012345678901234", '"\\u00e9\\"x"', "null"]
    lines = [f'{{"session": 1, "product": {{"id": {literal}}}}}' for literal in literals]
    lines.append('{"session": 1, "pro')
    report = harness.ingest_log(harness.write_file("\n".join(lines), "log.jsonl"))
    assert harness.sessions == [["7", "7.0", "123456789012345678901234", 'é"x']]
    assert report.dropped == {"unreadable": 1, "no_item": 1}
    assert report.samples["unreadable"].line == 6


def test_multi_block_array_keeps_line_numbers_and_is_rejected_if_truncated(harness, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_ROW_BYTES", 16_384)
    records = [{"session": index // 3, "item": index % 7 or None, "note": "],{" * 40} for index in range(400)]
    text = "[\n" + ",\n".join(map(json.dumps, records)) + ",\n5\n]"
    assert len(text) > 3 * json_lines.MAX_ROW_BYTES
    report = harness.ingest_log(harness.write_file(text, "log.json"))
    assert report.rows == 401
    assert report.samples["unreadable"].line == 402
    with pytest.raises(DataError, match="truncated"):
        harness.ingest_log(harness.write_file(text[:-50], "log.json"))
