"""What `fully_shard` keeps to itself: the gathered copies that stand for the shards in a graph."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from torch import Tensor
from torch.nn import Module


def state_key() -> str | None:
    """A sharded module has an attribute of this name. None if no module can be sharded yet."""
    return getattr(sys.modules.get("torch.distributed._composable.contract"), "STATE_KEY", None)


def shards_and_copies(modules: Iterable[Module]) -> list[tuple[Tensor, Tensor]]:
    """Of the parameters that were sharded with these modules, and have been gathered since."""
    states, key = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state"), state_key()
    found = (states._get_module_fsdp_state(m) for m in modules if states and key in vars(m))
    return [
        (parameter.sharded_param, vars(parameter)["_unsharded_param"])
        for own in map(vars, filter(None, found))
        # In torch 2.10 a module has one group at most.
        for group in filter(None, own.get("_fsdp_param_groups") or [own.get("_fsdp_param_group")])
        for parameter in group.fsdp_params
        if "_unsharded_param" in vars(parameter)
    ]


def shards_by_copy(modules: Iterable[Module]) -> dict[int, Tensor]:
    return {id(copy): shard for shard, copy in shards_and_copies(modules)}
