"""Atomic replacement of files and directories, and their permissions."""

import signal
import stat
import subprocess
import sys

import pytest
import synthetic_models

import trailvec
from trailvec.utils.filesystem import write_atomically

KILLED_REPLACEMENT = """
import os, shutil, signal, sys
from pathlib import Path
from trailvec.utils import filesystem

source, target, remaining_steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
if sys.argv[4] == "False":
    filesystem._swap_atomically = lambda *_: False

def kill_at_step(event, _):
    global remaining_steps
    if event in ("os.rename", "shutil.rmtree", "ctypes.dlopen"):
        remaining_steps -= 1
        if remaining_steps < 0:
            os.kill(os.getpid(), signal.SIGKILL)

with filesystem.write_atomically(target) as temporary_path:
    shutil.copytree(source, temporary_path)
    sys.addaudithook(kill_at_step)
"""


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("has_atomic_swap", [True, False])
def test_a_replacement_killed_at_any_step_leaves_a_model(tmp_path, has_atomic_swap):
    old_model, new_model = (
        synthetic_models.build_model(["a", "b"], [[1, 0], [0, 1]]),
        synthetic_models.build_special_ids_model(),
    )
    source, target = tmp_path / "source", tmp_path / "model"
    new_model.save(source)
    digests_after_kill = set()
    for step in range(20):
        old_model.save(target)
        arguments = map(str, (source, target, step, has_atomic_swap))
        status = subprocess.run([sys.executable, "-c", KILLED_REPLACEMENT, *arguments]).returncode
        if status == 0:
            break
        assert status == -signal.SIGKILL
        assert not has_atomic_swap or (target / "manifest.json").exists()
        digests_after_kill.add(trailvec.load(target).digest())
    assert digests_after_kill == {old_model.digest(), new_model.digest()}
    assert trailvec.load(target).digest() == new_model.digest()


def test_a_private_file_is_private_while_it_is_written(tmp_path):
    target = tmp_path / "users.csv"
    target.touch()
    target.chmod(0o644)
    with write_atomically(target, private=True) as temporary_path:
        temporary_path.write_text("user")
        assert get_mode(temporary_path) == 0o600
    assert get_mode(target) == 0o600


def test_a_replaced_file_gains_no_permission(tmp_path):
    target = tmp_path / "lists.csv"
    target.touch()
    target.chmod(0o600)
    with write_atomically(target) as temporary_path:
        temporary_path.write_text("item")
    assert (target.read_text(), get_mode(target)) == ("item", 0o600)
    assert list(tmp_path.iterdir()) == [target]
