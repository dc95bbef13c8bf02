"""Carries a library's messages between the processes of torchrun, over a Gloo group of its own."""

from __future__ import annotations

import atexit
import ctypes
import itertools
import mmap
import os
import tempfile
import threading
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
from torch import distributed

from gpipe._errors import Error

_HEADER, _BODY = 0, 1
_END = -1
"""The size of each process's last message to each other."""
# Silence is for the library's own heartbeat to judge.
_PATIENCE = timedelta(days=365)
_LIBRARIES = itertools.count()


@cache
def _rendezvous() -> tuple[distributed.Store, int, int]:
    store, rank, size = next(distributed.rendezvous("env://"))
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return distributed.PrefixStore(f"gpipe/{restarts}", store), rank, size


def _share(store: distributed.Store, first: int, own: int, count: int) -> mmap.mmap:
    """Memory of the `count` processes of a host, which no file names once all have it."""
    with ExitStack() as stack:
        if own == 0:
            created = stack.enter_context(tempfile.NamedTemporaryFile(dir="/dev/shm"))
            os.posix_fallocate(created.fileno(), 0, count * mmap.PAGESIZE)
            store.set(f"memory/{first}", created.name)
        with Path(store.get(f"memory/{first}").decode()).open("r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        store.set(f"mapped/{first + own}", "")
        store.wait([f"mapped/{first + each}" for each in range(count)])
    return memory


class Relay:
    """All processes make one together, before they first load a library."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._process = library, os.getpid()
        local = int(os.environ.get("LOCAL_RANK", 0))
        count = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
        try:
            store, self._rank, self._size = _rendezvous()
            store = distributed.PrefixStore(str(next(_LIBRARIES)), store)
            self._memory = _share(store, self._rank - local, local, count) if count else None
            self._group = distributed.ProcessGroupGloo(store, self._rank, self._size, _PATIENCE)
        except (OSError, RuntimeError, ValueError) as error:
            raise Error(f"the processes of torchrun cannot meet: {error}") from error
        # The library reads it until the process ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))
        shared = ctypes.byref(ctypes.c_char.from_buffer(self._memory)) if self._memory else None
        size = ctypes.c_size_t(len(self._memory or b""))
        library.gpipe_relay_open(self._rank, self._size, local, count or 1, shared, size)

        self._threads = [
            threading.Thread(target=x, daemon=True) for x in (self._send, self._receive)
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self._leave)

    def _put(self, peer: int, tag: int, size: int, address: int = 0) -> None:
        self._group.send(
            [torch.tensor([self._rank, tag, size], device="cpu")], peer, _HEADER
        ).wait()
        if size > 0:
            body = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
            self._group.send([body], peer, _BODY).wait()

    def _send(self) -> None:
        message = (ctypes.c_int64 * 4)()
        while self._library.gpipe_relay_next(message):
            has_failed = True
            with suppress(RuntimeError):
                self._put(*message)
                has_failed = False
            self._library.gpipe_relay_sent(has_failed)
        for peer in set(range(self._size)) - {self._rank}:
            with suppress(RuntimeError):
                self._put(peer, 0, _END)

    def _receive(self) -> None:
        header, ended = torch.empty(3, dtype=torch.int64), 0
        # The library finds a lost process by its heartbeat, and names it.
        with suppress(RuntimeError):
            while ended < self._size - 1:
                self._group.recv_anysource([header], _HEADER).wait()
                peer, tag, size = header.tolist()
                if size == _END:
                    ended += 1
                    continue
                body = torch.empty(size, dtype=torch.uint8)
                if size > 0:
                    self._group.recv([body], peer, _BODY).wait()
                address = ctypes.c_void_p(body.data_ptr())
                self._library.gpipe_relay_deliver(peer, tag, address, ctypes.c_size_t(size))

    def _leave(self) -> None:
        if os.getpid() == self._process:
            self._library.gpipe_relay_leave()
            for thread in self._threads:
                thread.join()
