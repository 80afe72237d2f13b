"""A folder of entries that is private to its user and bounded in size.

An entry is written atomically, and starts with a checksum of its name and its content.
What is read is unpickled and executed, so nothing is read that another user could have written.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CHECKSUM_BYTES = 32
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]+\.part)?")
"""An entry, or a partial one that a killed writer left."""
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
"""Entries are opened from the folder's descriptor, so it cannot be swapped for another."""
_SLACK = 16
"""A process measures the folder again once it has added 1 / `_SLACK` of the limit."""


class DiskStore:
    """Names are 64 hexadecimal digits. An error of the file system is a miss, or a lost write."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._free_bytes = 0

    def read(self, name: str) -> bytes | None:
        with suppress(OSError), _descriptor(self._folder, _FOLDER_FLAGS) as folder:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with _descriptor(name, flags, folder) as entry:
                status = os.fstat(entry)
                if not (stat.S_ISREG(status.st_mode) and status.st_size <= self._limit):
                    return None
                data = os.read(entry, status.st_size)
                checksum, content = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
                if checksum == _checksum(name, content):
                    with suppress(OSError):
                        os.utime(entry)  # Eviction is least recently used first.
                    return content
        return None

    def write(self, name: str, content: bytes) -> None:
        data = _checksum(name, content) + content
        if len(data) > self._limit:
            return
        part = f"{name}.{os.urandom(8).hex()}.part"
        with suppress(OSError):
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            with _descriptor(self._folder, _FOLDER_FLAGS) as folder:
                self._evict_for(folder, len(data))
                try:
                    with _descriptor(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, folder) as entry:
                        written = os.write(entry, data)
                    if written == len(data):
                        os.replace(part, name, src_dir_fd=folder, dst_dir_fd=folder)
                finally:
                    os.unlink(part, dir_fd=folder)

    def _evict_for(self, folder: int, size: int) -> None:
        self._free_bytes -= size
        if self._free_bytes >= 0:
            return
        entries = []
        for name in filter(_OURS.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                entries.append((status.st_mtime_ns, status.st_size, name))
        slack = self._limit // _SLACK
        free = self._limit - size - sum(taken for _, taken, _ in entries)
        for _, taken, name in sorted(entries):
            if free >= slack:
                break
            with suppress(OSError):
                os.unlink(name, dir_fd=folder)
            free += taken
        self._free_bytes = min(free, slack)


@contextmanager
def _descriptor(path: str | Path, flags: int, folder: int | None = None) -> Iterator[int]:
    """Raises PermissionError unless this user alone can change the file."""
    descriptor = os.open(path, flags, 0o600, dir_fd=folder)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"{path} is not private")
        yield descriptor
    finally:
        os.close(descriptor)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()
