"""An S3 object as a file that can seek. It holds one block in memory, and the next few while it is read forwards."""

import errno
import hashlib
import io
import os
from concurrent.futures import Future
from typing import Any

from wellcar.storage.background import DaemonThreads
from wellcar.storage.block_cache import BlockCache
from wellcar.storage.s3 import S3Object, read_range

BLOCK_BYTES = 4 << 20
_BLOCKS_AHEAD = 2


class S3File(io.RawIOBase):
    def __init__(self, source: S3Object, cache: BlockCache | None) -> None:
        self.name, self._source, self._cache = source.url, source, cache
        self._key = hashlib.sha256(f"{source.etag} {source.url}".encode()).hexdigest()[:32]
        self._position = self._read_since_seek = 0
        self._index, self._block = -1, b""
        self._start_afresh()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._source.size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self.name)
        if not 0 <= position - self._position < BLOCK_BYTES:
            self._read_since_seek = 0
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._source.size:
            return 0
        if self._process != os.getpid():
            self._start_afresh()
        index, start = divmod(self._position, BLOCK_BYTES)
        if index != self._index:
            self._enter(index)
        # A look at a header or at a line's end is not worth the blocks after it.
        if self._read_since_seek >= BLOCK_BYTES // 8:
            self._read_ahead()
        part = memoryview(self._block)[start : start + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        self._read_since_seek += len(part)
        return len(part)

    def close(self) -> None:
        if not self.closed and self._process == os.getpid():
            self._keep_only(range(0))
            self._threads.shutdown()
        self._block = b""
        super().close()

    def _start_afresh(self) -> None:
        """A forked process has none of its parent's threads, so what they were fetching would never come."""
        self._process, self._threads = os.getpid(), DaemonThreads(_BLOCKS_AHEAD)
        self._ahead: dict[int, Future[bytes]] = {}

    def _enter(self, index: int) -> None:
        coming = self._ahead.pop(index, None)
        self._keep_only(range(index + 1, index + 1 + _BLOCKS_AHEAD))
        self._block = coming.result() if coming else self._fetch(index)
        self._index = index

    def _read_ahead(self) -> None:
        for index in range(self._index + 1, self._index + 1 + _BLOCKS_AHEAD):
            if index not in self._ahead and index * BLOCK_BYTES < self._source.size:
                self._ahead[index] = self._threads.submit(self._fetch, index)

    def _keep_only(self, wanted: range) -> None:
        for index in self._ahead.keys() - wanted:
            self._ahead.pop(index).cancel()

    def _fetch(self, index: int) -> bytes:
        name, start = f"{self._key}-{index}", index * BLOCK_BYTES
        size = min(BLOCK_BYTES, self._source.size - start)
        if self._cache and (block := self._cache.get(name, size)):
            return block
        block = read_range(self._source, start, size)
        if self._cache:
            self._cache.put(name, block)
        return block
