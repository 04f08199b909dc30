"""XML, RSS and Atom feeds are read as tables, within limits and without expanding entities."""

import gzip

import pytest

from trailvec import DataError
from trailvec.ingest import read_table
from trailvec.ingest.readers import xml_feed
from trailvec.settings import Settings

NAMESPACE = 'xmlns:g="http://base.google.com/ns/1.0"'


def read_feed(tmp_path, content, name="feed.xml", **settings):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / name, Settings(**settings)).to_pylist()


def test_rss_items_have_nested_and_repeated_fields(tmp_path):
    feed = f"""
    <?xml version="1.0"?><rss {NAMESPACE}><channel><title>Shop</title>
    <item><g:id>007</g:id><title><![CDATA[Salt & pepper]]></title><g:price>9.00 EUR</g:price>
      <g:shipping><g:price>4.00 EUR</g:price></g:shipping><g:color>red</g:color><g:color>blue</g:color></item>
    <item><g:id>8</g:id><title>A &amp; B</title><g:price/></item></channel></rss>"""
    assert read_feed(tmp_path, gzip.compress(feed.encode()), "feed.gz") == [
        {
            "id": "007",
            "title": "Salt & pepper",
            "price": "9.00 EUR",
            "shipping.price": "4.00 EUR",
            "color": ["red", "blue"],
        },
        {"id": "8", "title": "A & B", "price": None, "shipping.price": None, "color": None},
    ]


def test_extension_id_replaces_the_atom_id(tmp_path):
    entry = "<entry><id>urn:1</id><g:id>a</g:id></entry>"
    feed = f'<feed xmlns="http://www.w3.org/2005/Atom" {NAMESPACE}>{entry}</feed>'
    assert read_feed(tmp_path, feed) == [{"id": "a"}]


def test_children_of_the_root_are_records_by_default(tmp_path):
    fields = '<param name="Farbe">grün</param><tags><tag>x</tag><tag>y</tag></tags>'
    feed = f'<waren><ware sku="a">{fields}</ware></waren>'
    expected = [{"sku": "a", "Farbe": "grün", "tags": ["x", "y"]}]
    assert (
        read_feed(tmp_path, f'<?xml version="1.0" encoding="ISO-8859-1"?>{feed}'.encode("latin-1"))
        == expected
    )
    assert read_feed(tmp_path, feed.encode("cp1252"), encoding="cp1252") == expected


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ('<!DOCTYPE r [<!ENTITY e "x">]><r><item><id>&e;</id></item></r>', "declares XML entities"),
        ("<r>\n<item><id>A & B</id></item></r>", "cannot be read as XML.*line 2"),
        ("<a>" * 40 + "</a>" * 40, "over 32 elements deep"),
        ("<r>" + "<item><id>1</id></item>" * 100 + "</r>", "which is the limit"),
    ],
)
def test_invalid_feed_reports_its_cause(tmp_path, monkeypatch, feed, message):
    monkeypatch.setattr(xml_feed, "MAX_FEED_BYTES", 1000)
    with pytest.raises(DataError, match=message):
        read_feed(tmp_path, feed)
