"""The shard behind a gathered parameter, which a module shows while its unit is unsharded."""

import weakref
from typing import Any

from torch import Tensor

# By the gathered parameter's id, an object that holds it as `unsharded`, beside `sharded`.
OWNERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def gradient_holder(param: Tensor) -> Tensor:
    """The parameter whose `.grad` an optimizer reads."""
    owner = OWNERS.get(id(param))
    return owner.sharded if owner is not None and owner.unsharded is param else param
