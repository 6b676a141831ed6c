"""The processes of a job: which one this is, and how they come to agree."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fxsurgery.errors import SurgeryError, first_line
from fxsurgery.ir import collectives
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.collectives import Share
from fxsurgery.parallel import likeness

Value = TypeVar("Value")

_PLAYED: ContextVar[int | None] = ContextVar("rank_played", default=None)
_DECIDING: ContextVar[Sequence[dist.ProcessGroup]] = ContextVar("groups_deciding", default=())


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def _is_launched() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def own_rank() -> int:
    if (played := _PLAYED.get()) is not None:
        return played
    return dist.get_rank() if is_running() else int(os.environ["RANK"]) if _is_launched() else 0


@contextmanager
def playing(rank: int) -> Iterator[None]:
    """Have the split give another rank's share."""
    token = _PLAYED.set(rank)
    try:
        yield
    finally:
        _PLAYED.reset(token)


def exchange(topic: str, value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """Each rank's value. Any two such calls fit each other, so ranks out of step get an error."""
    gathered: list[Any] = [None] * dist.get_world_size(group)
    try:
        with torch.inference_mode(False):
            dist.all_gather_object(gathered, (topic, value), group)
    except RuntimeError as error:
        raise SurgeryError(
            f"Rank {dist.get_rank()} waited in vain for the others at {topic} "
            f"({first_line(error):.200}). One has died, or does not make the same calls."
        ) from error
    for rank, (theirs, _) in enumerate(gathered):
        if theirs != gathered[0][0]:
            raise SurgeryError(
                f"Rank 0 is at {gathered[0][0]}, and rank {rank} at {theirs}. All ranks must make "
                "the same calls in the same order."
            )
    return [each for _, each in gathered]


def require_same(topic: str, what: str, value: Any) -> None:
    values = exchange(topic, value)
    for rank in (rank for rank, theirs in enumerate(values) if theirs != values[0]):
        raise SurgeryError(
            f"At {topic}, ranks 0 and {rank} have different {what}. The ranks of a split model "
            "work on one request together, so give them all the same."
        )


def from_first_rank(tensor: Tensor) -> Tensor:
    group = collectives.whole_job().group_name
    sent = collectives.operator("broadcast")(tensor.contiguous(), 0, group)
    received: Tensor = collectives.operator("wait_tensor")(sent)
    return received


def join(bundle: Bundle, share: Share, topic: str) -> dist.ProcessGroup:
    """The job's group, once all its ranks have shown that they hold the shares of one program."""
    if not is_running():
        if not _is_launched():
            raise SurgeryError(
                f"This program is {share} of a split model, and there is no other process. Run the "
                f"script with `torchrun --nproc-per-node {share.ranks}`. In one process, "
                "s.verify() runs all ranks."
            )
        if bundle.first.device.type == "cuda":
            torch.cuda.set_device(bundle.first.device)
        dist.init_process_group()
    listings = {entry: likeness.listing(p, likeness.by_dataflow(p)) for entry, p in bundle.items()}
    sharding = bundle.first.sharding
    found = exchange(topic, (share, listings, sharding and sharding.checksum))
    for rank, (theirs, _, _) in enumerate(found):
        if theirs.ranks != len(found):
            raise SurgeryError(
                f"Rank {rank} has split the model among {theirs.ranks} ranks, and the job has "
                f"{len(found)}. Use tensor_parallel(ranks={len(found)}), or "
                f"`torchrun --nproc-per-node {theirs.ranks}`."
            )
    for rank, (theirs, programs, weights) in enumerate(found):
        if theirs.rank != rank:
            raise SurgeryError(
                f"Rank {rank} holds the share of rank {theirs.rank}. Start the process group "
                "before tensor_parallel is applied, and give each rank a file of its own."
            )
        if difference := _difference(found[0][1], programs, rank):
            raise SurgeryError(
                f"Ranks have different programs: {difference}. Capture the same model on each, and "
                "apply the same steps, as s.replay(recipe) does."
            )
        if weights != found[0][2]:
            raise SurgeryError(
                f"Ranks 0 and {rank} have split models with different weights. Load one checkpoint "
                "on all, or set one seed before a random model is made."
            )
    return collectives.whole_job()


def _difference(first: dict[str, Any], other: dict[str, Any], rank: int) -> str:
    if list(first) != list(other):
        return f"rank 0 has the entries {', '.join(first)}, and rank {rank} {', '.join(other)}"
    for entry in first:
        if found := likeness.first_difference(first[entry], other[entry]):
            return f"in {entry}, rank 0 has {found[0]} where rank {rank} has {found[1]}"
    return ""


@contextmanager
def same_draws(device: torch.device) -> Iterator[None]:
    """All ranks draw rank 0's random numbers. The others get their own generators back."""
    gpus = [device] if device.type == "cuda" else []
    own = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
    state, *of_gpus = exchange("sampling", own)[0]
    with torch.random.fork_rng(gpus, enabled=dist.get_rank() > 0):
        torch.set_rng_state(state)
        for gpu, each in zip(gpus, of_gpus, strict=True):
            torch.cuda.set_rng_state(each, gpu)
        yield


@contextmanager
def deciding_together(bundle: Bundle, lossy: bool) -> Iterator[None]:
    """Each rank measures alone, so that none waits for another. ``agreed`` joins the findings."""
    groups: list[dist.ProcessGroup] = []
    calls = [node for program in bundle.values() for node in program.names]
    names = list(dict.fromkeys(filter(None, map(collectives.group_name_of, calls))))
    if not names:
        yield
        return
    if lossy:
        raise SurgeryError(
            "One rank cannot measure the whole model's loss, so optimize(lossy=True) cannot take a "
            "split model. Apply quantize_weights yourself, and check it with s.verify(max_kl=...)."
        )
    if bundle.share is None:
        groups = list(map(collectives.group_named, names))
    elif is_running() or _is_launched():
        groups = [join(bundle, bundle.share, "optimize")]
    token = _DECIDING.set(groups)
    try:
        with collectives.alone():
            yield
    finally:
        _DECIDING.reset(token)


def agreed(topic: str, value: Value, choose: Callable[[list[Value]], Value]) -> Value:
    """What ``choose`` takes from the values of the ranks that are deciding together."""
    for group in _DECIDING.get():
        value = choose(exchange(topic, value, group))
    return value


def objection(own: str | None) -> str:
    """The first that any rank has."""
    return agreed("a verdict", own or "", lambda ranks: next(filter(None, ranks), ""))
