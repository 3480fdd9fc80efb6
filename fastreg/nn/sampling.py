"""Lets `mc_dropout` switch on fastreg's dropout and noise functions. Torch's function modes see only torch's."""

import threading

from torch.nn import Module


class Sampling(threading.local):
    """One thread's state."""

    running: tuple[Module, ...] = ()  # the modules that `mc_dropout` samples and that are now running, innermost last
    has_mode = False  # whether this thread has entered `mc_dropout`, and so has its function mode
    switched = False  # whether a function has been switched on

    def switches_on(self) -> bool:
        """Asked by a dropout or noise function whose `training` is false."""
        if self.running:
            self.switched = True
        return bool(self.running)


sampling = Sampling()
