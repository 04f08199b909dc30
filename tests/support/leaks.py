"""A scan for secrets and user ids that fails when there is nothing to scan."""

from pathlib import Path

from trailvec.utils.filesystem import list_files_recursively


def assert_not_in_files(directory, *secrets, ignored_names=()):
    """Assert that the directory has files with content, and that none contains any of the byte strings."""
    files = [file for file in list_files_recursively(Path(directory)) if file.name not in ignored_names]
    assert any(file.stat().st_size for file in files), f"{directory} has no content to scan"
    leaking_files = [file for file in files if any(secret in file.read_bytes() for secret in secrets)]
    assert not leaking_files
