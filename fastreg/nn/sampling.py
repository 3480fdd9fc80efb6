"""Lets `mc_dropout` switch on fastreg's dropout and noise functions. Torch's function modes see only torch's."""

import threading

from torch.nn import Module


class ThreadState:
    def __init__(self) -> None:
        self.running: tuple[Module, ...] = ()  # the sampled modules that are now running, innermost last
        self.has_mode = False  # whether this thread has entered `mc_dropout`, and so has its function mode


class Sampling:
    def __init__(self) -> None:
        self.blocks: list[None] = []  # an entry for each open `mc_dropout`. Unlike a counter, a list needs no lock
        self.switched = False  # whether a function has been switched on
        self._local = threading.local()  # not a subclass of it: Dynamo loses writes to those

    def of_thread(self) -> ThreadState:
        if not hasattr(self._local, "state"):
            self._local.state = ThreadState()
        return self._local.state

    def switches_on(self) -> bool:
        """Whether a dropout or noise function should run although its `training` is False."""
        if not (self.blocks and self.of_thread().running):
            return False
        self.switched = True
        return True


sampling = Sampling()
