"""The tutorial and the guides, run as written. Only the log's size and the server's port differ."""

import re
import shlex
import shutil
import subprocess
import tomllib
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import run_command, start_process
from flow_fixtures import isolate_environment
from manual import DOCS, list_code_blocks
from model_server import start_trailvec_server

from trailvec import simulation
from trailvec.settings import parse_settings

pytestmark = pytest.mark.real_flows

EVENT_COUNT = 20_000
EXPECTED_OUTPUT = {
    "ab-test": ["Experiment widget is running", '"recommendation_id"', "users are needed", "widget ran from"],
    "for-you": ["User u0000004", "Wrote the users table"],
    "gensim": [],
    "nightly": ["Version 2 is the champion.", "Training 'items' at", "Version 1 is the champion again"],
    "notebook": [],
    "present-model": ["the log's events from 2025-03-22", "v1 against present.txt"],
    "product-pages": ["Version 2 is the champion.", "Blue hiking boots by Alder", "Wrote the neighbours"],
    "site-pages": [
        '"source":"trending","fields":{"label":"Black hiking boots by Alder","price":90}',
        '"reason":{"type":"',
        '"history":"stored"',
        '{"item":"SKU-NEW","score":0.0,"source":"unknown"}]',
        '"accepted":1',
        '"fields":{"label":"Navy hiking boots by Alder","price":95}',
        '{"unavailable":1}',
    ],
}
"""Text that the commands of each guide must print."""


class PageRunner(ExitStack):
    """Runs a page's code blocks in the working directory. On exit, it stops the servers that they started."""

    server_url = None

    def run_page(self, page):
        """Run every code block of `page`, and return the output of its commands."""
        output = ""
        for (language, *file_name), content in list_code_blocks(page):
            match language:
                case "sh":
                    for line in content.replace("\\\n", "").splitlines():
                        output += self._run_command_line(shlex.split(line, comments=True))
                case "python":
                    exec(content, {})
                case "toml":  # Only validated, because its webhook URL is external.
                    parse_settings(tomllib.loads(content))
                case "csv":
                    Path(*file_name).write_text(content)
                case _:
                    assert language == "text"
        return output

    def _run_command_line(self, words):
        match words:
            case ["python", "-c", code]:
                exec(code, {})
                return ""
            case ["trailvec", "serve", "--port", "8000"]:
                server = self.enter_context(start_trailvec_server("--store", Path.cwd() / ".trailvec"))
                self.server_url = server.url
                return ""
            case ["curl", address, *flags]:
                url = self.server_url + address.removeprefix("localhost:8000")
                command = ["curl", "--silent", "--fail-with-body", "--noproxy", "*", url, *flags]
                process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
                assert process.returncode == 0, process.stdout
                assert '"results":[]' not in process.stdout, words
                return process.stdout
            case ["trailvec", "schedule", *flags]:
                with start_process("schedule", *flags) as process:
                    return process.stderr.readline()
            case ["trailvec", *arguments]:
                return run_command(*arguments)
        pytest.fail(f"Cannot run {shlex.join(words)}")


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory, prefect_url):
    """The `directory` in which the tutorial was run, and its `output`."""
    directory = tmp_path_factory.mktemp("tutorial")
    write_log = simulation.write_log
    with pytest.MonkeyPatch.context() as patch, PageRunner() as runner:
        isolate_environment(patch, directory)
        patch.setenv("PREFECT_API_URL", prefect_url)
        patch.setattr(simulation, "write_log", lambda path, events: write_log(path, EVENT_COUNT))
        return SimpleNamespace(directory=directory, output=runner.run_page(DOCS / "tutorial.md"))


def test_tutorial_goes_from_a_log_to_lists_over_http(tutorial):
    assert "Version 1 is the champion." in tutorial.output
    assert re.search(r"Verdict +The model .* the best baseline, co-visitation: HR@20", tutorial.output)
    assert re.search(r'"version": ?1, ?"results": ?\[\{"item": ?"SKU-', tutorial.output)
    assert (tutorial.directory / "report.html").exists()


@pytest.mark.parametrize("page", sorted(DOCS.glob("guides/*.md")), ids=lambda page: page.stem)
def test_guide_runs_in_the_tutorial_directory(page, tutorial, flow_engine):
    shutil.copytree(tutorial.directory, ".", dirs_exist_ok=True)
    paths_before = set(Path().iterdir())
    with PageRunner() as runner:
        output = runner.run_page(page)
    assert [text for text in EXPECTED_OUTPUT[page.stem] if text not in output] == [], output
    assert set(Path().iterdir()) > paths_before
