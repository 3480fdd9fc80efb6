"""Lets several processes share a GPU: they build and compile at the same time, and each times alone."""

import fcntl
from contextlib import contextmanager


class Turns:
    """A readers-writer lock over two files in `folder`. Its owner is a reader, except inside `alone`.

    Every process that waits to time does so before any goes back to compiling. The system releases the locks of a
    process that dies.
    """

    def __init__(self, folder):
        self._device, self._queue = ((folder / name).open("w") for name in (".device.lock", ".queue.lock"))
        self._share()

    def _share(self):
        fcntl.flock(self._queue, fcntl.LOCK_EX)  # waits until nobody is timing or queuing to
        fcntl.flock(self._device, fcntl.LOCK_SH)
        fcntl.flock(self._queue, fcntl.LOCK_UN)

    @contextmanager
    def alone(self):
        fcntl.flock(self._queue, fcntl.LOCK_SH)
        fcntl.flock(self._device, fcntl.LOCK_UN)
        fcntl.flock(self._device, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._device, fcntl.LOCK_UN)
            fcntl.flock(self._queue, fcntl.LOCK_UN)
            self._share()

    def close(self):
        self._device.close()
        self._queue.close()
