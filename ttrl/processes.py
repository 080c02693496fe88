"""The processes of a run, as accelerate or torchrun started them. With one process, all of this is trivial."""

import datetime
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import psutil

from ttrl.errors import NotFinite, UserError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# The others wait while the main process starts a server or writes a report. NCCL would give up after 10 minutes.
PATIENCE = datetime.timedelta(hours=6)


def world() -> Any:
    import torch  # here, as `ttrl data` and --help must not wait for it
    from accelerate import PartialState

    on_cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    return PartialState(cpu=on_cpu, timeout=PATIENCE)


def part() -> None:
    """A process that exits while its group is open can abort in the group's threads, after the work is done."""
    if "WORLD_SIZE" in os.environ and world().num_processes > 1:
        world().wait_for_everyone()
        world().destroy_process_group()


def _attempt(work: Callable[[], _Result]) -> _Result | UserError:
    """An error that a user can mend must reach every process, or the others would wait for this one."""
    try:
        return work()
    except UserError as error:
        if world().num_processes == 1:
            raise
        return error if isinstance(error, NotFinite) else UserError(str(error))  # one that can be pickled


def use_threads(threads: int | None) -> None:
    """Launchers set OMP_NUM_THREADS=1, which would idle most of a CPU. Share the cores out instead."""
    import torch

    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    if not threads and launched and os.environ.get("OMP_NUM_THREADS") == "1":
        cores = psutil.cpu_count(logical=False) or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(max(cores, 2), len(os.sched_getaffinity(0)))
        threads = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if threads:
        torch.set_num_threads(threads)


def from_main(make: Callable[[], _Result]) -> _Result:
    """Call `make` on the main process only, and give every process its result."""
    from accelerate.utils import broadcast_object_list

    (result,) = broadcast_object_list([_attempt(make) if world().is_main_process else None])
    if isinstance(result, UserError):
        raise result
    return result


def everywhere(make: Callable[[], _Result]) -> _Result:
    """Call `make` on each process. If it fails on one, it fails on all."""
    result = _attempt(make)
    for error in gather([result] if isinstance(result, UserError) else []):
        raise error
    return result  # type: ignore[return-value]


def gather(items: Sequence[_Item]) -> list[_Item]:
    """Every process's items, in rank order."""
    from accelerate.utils import gather_object

    world()
    return gather_object(list(items))


def own_share(items: Sequence[_Item]) -> Sequence[_Item]:
    """The main process, which keeps the log, always gets one."""
    rank, count = world().process_index, world().num_processes
    return items[-(-rank * len(items) // count) : -(-(rank + 1) * len(items) // count)]


def spread(work: Callable[[Sequence[_Item]], Sequence[_Result]], items: Sequence[_Item]) -> list[_Result]:
    """Share `items` out, and give every process all the results, in order."""
    share = own_share(items)
    return gather(everywhere(lambda: work(share) if share else []))
