"""Commands that run gensim and the previous release of trailvec, each in an environment that uv caches."""

import subprocess
from pathlib import Path

RELEASED_VERSION = "0.3.0"
RELEASED_COMMIT = "fa761da"
_UV_RUN = ["uv", "run", "--quiet", "--no-project", "--isolated", "--compile-bytecode"]

GENSIM_PYTHON = [*_UV_RUN, "--python", ">=3.11,<3.14", "--with", "gensim>=4.4", "--with", "duckdb", "python"]
"""gensim has no build for a newer Python."""
_ROOT = Path(__file__).resolve().parents[1]
RELEASED_PYTHON = [
    *_UV_RUN,
    "--python",
    "3.15",
    "--with",
    f"git+{_ROOT.as_uri()}@{RELEASED_COMMIT}",
    "python",
]


def time_gensim(*arguments: object) -> float:
    """Return the seconds that gensim_peer.py reports for these arguments: a function's name and its own."""
    command = [*GENSIM_PYTHON, Path(__file__).with_name("gensim_peer.py"), *arguments]
    return float(subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE).stdout)
