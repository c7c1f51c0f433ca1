"""The processes that train together under `torchrun`. A process that trains alone is a group of one."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from dspark._loading.models import LoadOptions
from dspark.errors import Error

T = TypeVar("T")


class ProcessGroup:
    """The processes of a run. Only rank 0 touches the run's files, so machines need no shared disk."""

    def __init__(self) -> None:
        joined = distributed.is_available() and distributed.is_initialized()
        self.rank, self.world_size = (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)

    def all_gather(self, value: T) -> list[T]:
        """Returns every process's value, in order of rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Does the work on rank 0, and gives every process its result or its error."""
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.rank == 0 else None
        except (Error, OSError) as error:
            outcome[1] = error
        if self.world_size > 1:
            distributed.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites every process's tensors with those of rank 0."""
        for tensor in tensors if self.world_size > 1 else ():
            distributed.broadcast(tensor, 0)

    def data_parallel(self, network: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(network, broadcast_buffers=False) if self.world_size > 1 else network


@contextmanager
def joining(minutes: float) -> Iterator[ProcessGroup]:
    """Joins the processes that `torchrun` started, unless the caller has."""
    joins = (
        int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ and not distributed.is_initialized()
    )
    if joins:
        has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
        # Processes wait for each other through whole phases.
        patience = timedelta(minutes=min(minutes, 1e6) + 60)
        distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=patience)
    try:
        yield ProcessGroup()
    finally:
        if joins:
            distributed.destroy_process_group()


def own_hardware(processes: ProcessGroup, options: LoadOptions, *, is_loaded: bool) -> LoadOptions:
    """Returns the options with this process's GPU and its share of the machine's processors."""
    if processes.world_size == 1:
        return options
    share = max(1, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    device = options.device
    if device in ("auto", "cuda") and torch.cuda.is_available() and not is_loaded:
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    return replace(options, threads=options.threads or share, device=device)
