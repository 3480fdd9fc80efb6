"""torch's wrappers of a whole model."""

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from fastreg.torch_internals import COMPILED_CHILD

KEY_PREFIXES = (f"{COMPILED_CHILD}.", "module.")  # what the wrappers put before the model's state_dict keys


def unwrapped(model: Module) -> Module:
    """The model inside the wrappers of `torch.compile`, DataParallel and DistributedDataParallel, however nested."""
    if isinstance(model, DataParallel | DistributedDataParallel):
        return unwrapped(model.module)
    inner = getattr(model, COMPILED_CHILD, None)
    return model if inner is None else unwrapped(inner)
