"""A wheel of the running trailvec, which is stored with each model for machines that lack the package."""

import base64
import hashlib
import zipfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_SOURCE_SUFFIXES = (".py", ".sql", ".toml", ".jsonl", ".html", ".css", ".js", ".typed")


def write_wheel(directory: Path) -> Path:
    """Write the wheel into directory, and return its path.

    It declares no dependencies, because the model's requirements pin the few that serving needs.
    """
    release = version("trailvec")
    info_directory = f"trailvec-{release}.dist-info"
    prefix_length = len(_PACKAGE_DIRECTORY.parent.parts)
    paths = _iter_source_files(_PACKAGE_DIRECTORY)
    files = {"/".join(path.parts[prefix_length:]): path.read_bytes() for path in paths}
    files[f"{info_directory}/METADATA"] = (
        f"Metadata-Version: 2.1\nName: trailvec\nVersion: {release}\n".encode()
    )
    files[f"{info_directory}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = "".join(
        f"{name},sha256={_hash_content(content)},{len(content)}\n" for name, content in files.items()
    )
    files[f"{info_directory}/RECORD"] = f"{record}{info_directory}/RECORD,,\n".encode()
    wheel = directory / f"trailvec-{release}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return wheel


def _iter_source_files(directory: Path) -> Iterator[Path]:
    # A checkout has symbolic links for flows, schemas and sql.
    for parent, directory_names, file_names in directory.walk(follow_symlinks=True):
        directory_names[:] = sorted(set(directory_names) - {"__pycache__"})
        yield from (parent / name for name in sorted(file_names) if name.endswith(_SOURCE_SUFFIXES))


def _hash_content(content: bytes) -> str:
    """Return the SHA-256 in the encoding of a wheel's RECORD file."""
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
