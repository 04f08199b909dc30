"""The cache of file fingerprints."""

import hashlib
import time
from unittest.mock import Mock

from trailvec.utils import hashing


def test_a_large_file_is_read_once_until_it_changes_or_its_entry_expires(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    hash_file = Mock(wraps=hashing.hash_file)
    monkeypatch.setattr(hashing, "hash_file", hash_file)
    path = tmp_path / "large"
    path.write_bytes(bytes(hashing.MIN_CACHED_FILE_BYTES))
    assert hashing.fingerprint_file(path) == hashing.fingerprint_file(path)
    assert hash_file.call_count == 1

    changed_content = b"x" * hashing.MIN_CACHED_FILE_BYTES
    path.write_bytes(changed_content)
    assert hashing.fingerprint_file(path) == hashlib.sha256(changed_content).digest()

    monkeypatch.setattr(hashing, "CHECKSUM_TTL_SECONDS", 0)
    hashing.fingerprint_file(path)
    assert hash_file.call_count == 3


def test_a_medium_file_is_read_once_in_a_process_until_it_changes(tmp_path, monkeypatch):
    hash_file = Mock(wraps=hashing.hash_file)
    monkeypatch.setattr(hashing, "hash_file", hash_file)
    path = tmp_path / "medium"
    for byte in b"ab":
        content = bytes([byte]) * hashing.MIN_MEMOIZED_FILE_BYTES
        path.write_bytes(content)
        time.sleep(max(hashing._get_seconds_until_clock_tick(path.stat()), 0))
        assert hashing.fingerprint_file(path) == hashing.fingerprint_file(path)
        assert hashing.fingerprint_file(path) == hashlib.sha256(content).digest()
    assert hash_file.call_count == 2


def test_a_linked_file_is_not_read_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    content = bytes(hashing.MIN_CACHED_FILE_BYTES)
    (tmp_path / "source").write_bytes(content)
    hashing.link_file(tmp_path / "source", tmp_path / "link")
    monkeypatch.delattr(hashing, "hash_file")
    assert hashing.fingerprint_file(tmp_path / "link") == hashlib.sha256(content).digest()
