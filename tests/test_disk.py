"""The one atomic write."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.disk import write_atomically


def test_a_file_and_its_new_folder_are_private_unless_asked(tmp_path):
    private, public, ordinary = tmp_path / "a/secret", tmp_path / "b/inventory", tmp_path / "ordinary"
    write_atomically(private, b"1")
    write_atomically(public, b"2", private=False)
    ordinary.touch()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (private, private.parent)] == [0o600, 0o700]
    assert public.stat().st_mode == ordinary.stat().st_mode


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]


def test_threads_that_write_one_file_do_not_mix(tmp_path):
    contents = [bytes([number]) * 100_000 for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: write_atomically(tmp_path / "file", content), contents))
    assert (tmp_path / "file").read_bytes() in contents
