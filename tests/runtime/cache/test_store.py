"""The folder of the disk cache."""

import os
import signal

import pytest

from kachel.runtime.cache.store import DiskStore
from tests.runtime.support import exit_code, start_child

A, B = "a" * 64, "b" * 64


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "private"


@pytest.fixture
def store(folder):
    store = DiskStore(folder, 10_000)
    store.write(A, b"content")
    assert store.read(A) == b"content"
    return store


def test_it_is_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        DiskStore(folder, 1000).write(A, b"content")
    finally:
        os.umask(before)
    modes = [path.stat().st_mode & 0o777 for path in (folder.parent, folder, folder / A)]
    assert modes == [0o700, 0o700, 0o600]


def test_any_damage_is_a_miss_and_is_mended(store, folder):
    whole = (folder / A).read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in (*flipped, *(whole[:at] for at in range(len(whole))), whole + b"\0"):
        (folder / A).write_bytes(damaged)
        assert store.read(A) is None
    store.write(A, b"again")
    assert store.read(A) == b"again"


def test_an_entry_under_another_name_is_a_miss(store, folder):
    (folder / A).rename(folder / B)
    assert store.read(B) is None


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_what_is_not_a_file_is_a_miss(store, folder, make):
    make(folder / B, 0o700)
    assert store.read(B) is None
    store.write(B, b"content")
    assert sorted(path.name for path in folder.iterdir()) == [A, B]


@pytest.mark.parametrize("mode", [0o720, 0o702])
@pytest.mark.parametrize("name", ["", A], ids=["folder", "entry"])
def test_what_others_may_write_is_not_read(store, folder, name, mode):
    (folder / name).chmod(mode)
    assert store.read(A) is None


def test_what_another_user_owns_is_neither_read_nor_written(store, folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert store.read(A) is None
    store.write(B, b"content")
    assert not (folder / B).exists()


def test_links_are_not_followed(store, folder, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    assert DiskStore(tmp_path / "link", 10_000).read(A) is None
    (folder / A).symlink_to((folder / A).rename(tmp_path / A))
    assert store.read(A) is None


def test_the_entries_used_last_stay_within_the_limit(store, folder):
    (folder / "notes.txt").write_text("not an entry")
    for number in range(40):
        store.write(name := f"{number:064x}", bytes(500))
        os.utime(folder / name, (number, number))
        assert store.read(A)
        assert sum(path.stat().st_size for path in folder.glob("?" * 64)) <= 10_000
    store.write(B, bytes(10_000))
    assert [store.read(name) for name in ("0" * 64, B)] == [None, None]
    assert all(store.read(f"{number:064x}") for number in range(25, 40))
    assert (folder / "notes.txt").exists()


def test_a_writer_that_is_killed_leaves_the_old_entry_and_its_scrap_is_evicted(store, folder):
    def die_in_mid_write():
        write = os.write
        os.write = lambda file, data: (write(file, data[:5000]), signal.raise_signal(9))
        store.write(A, bytes(8000))

    assert exit_code(start_child(die_in_mid_write)) == -signal.SIGKILL
    assert store.read(A) == b"content"
    assert len(list(folder.glob("*.part"))) == 1
    store.write(B, bytes(8000))
    assert not list(folder.glob("*.part"))
