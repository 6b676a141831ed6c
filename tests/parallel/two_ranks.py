"""Two Gloo processes that go through all cases, and write down what became of each.

python -m tests.parallel.two_ranks FOLDER [cuda]
"""

import datetime
import faulthandler
import functools
import json
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.parallel import job
from tests.generation.models import prompts, small
from tests.parallel.models import Attention, Block, collectives_in, example, split

TIMEOUT = 300
GIVEN = prompts(2, 7, padding=[2])


@functools.cache
def llama():
    model = small("llama", num_hidden_layers=1, tie_word_embeddings=True, attention_bias=True)
    with torch.device("meta"):
        empty = type(model)(model.config).eval()
    return model, fxs.Surgery.for_generation(empty, max_length=24, batch=2).entries


@functools.cache
def generator(folder):
    s = fxs.Surgery(llama()[1])
    s.apply(passes.tensor_parallel(ranks=2))
    s.apply(passes.merge_linears)
    return s.with_weights(folder / "llama").module()


def fails(message):
    return pytest.raises(fxs.SurgeryError, match=message)


def seeded(kind, *args, seed=0):
    torch.manual_seed(seed)
    return kind(*args).eval()


def a_model_read_in_parts_generates_the_same_text(rank, folder):
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (each.generate(**GIVEN, **options) for each in (generator(folder), llama()[0]))
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits)
    assert torch.equal(generator(folder).generate(**GIVEN, max_new_tokens=8), theirs.sequences)


def all_ranks_sample_the_first_ranks_tokens(rank, folder):
    options = {**GIVEN, "max_new_tokens": 8, "do_sample": True}
    one_row = {"input_ids": GIVEN["input_ids"][1:], "attention_mask": GIVEN["attention_mask"][1:]}
    own_stop = transformers.StoppingCriteriaList([lambda ids, _: ids[:, 0] < 0] * rank)
    for more in ({}, {"stopping_criteria": own_stop}, {**one_row, "num_beams": 2}):
        torch.manual_seed(0)
        expected = llama()[0].generate(**options | more)
        torch.manual_seed(rank)
        assert torch.equal(generator(folder).generate(**options | more), expected)


def one_rank_can_end_the_text(rank, folder):
    stop = transformers.StoppingCriteriaList(
        [lambda ids, _: ids[:, 0] * 0 + ids.shape[1] > 8] * rank
    )
    assert (
        generator(folder).generate(**GIVEN, max_new_tokens=8, stopping_criteria=stop).shape[1] == 9
    )


def different_requests_are_an_error(rank, folder):
    with fails("different prompts"):
        generator(folder).generate(**prompts(2, 7, seed=rank), max_new_tokens=4)
    with fails("different max_"):
        generator(folder).generate(**GIVEN, max_new_tokens=4 + rank)
    with fails("different inputs"):
        split(seeded(Block)).module()(example() + rank)


def ranks_that_do_not_fit_are_an_error(rank, folder):
    with fails("among 4 ranks, and the job has 2"):
        split(seeded(Block), ranks=2 + 2 * rank).module()
    with fails("different weights"):
        split(seeded(Block, seed=rank)).module()
    with fails("Rank 1 holds the share of rank 0"), job.playing(0):
        split(seeded(Block)).module()
    s = split(seeded(Block))
    if rank:
        s.set_argument("gelu", "approximate", "tanh")
    with fails("different programs: in forward, rank 0 has gelu"):
        s.module()


def the_order_of_independent_work_may_differ(rank, folder):
    """As Gemma 3's does, whose code loops over a set of strings."""

    def between(h):
        parts = {name: getattr(h, name)() for name in ("sin", "tanh")[:: 1 - 2 * rank]}
        return parts["sin"] - parts["tanh"]

    model = seeded(Block, between)
    torch.testing.assert_close(split(model).module()(example()), model(example()))


def a_recipe_replays_and_a_share_is_saved(rank, folder):
    s = fxs.Surgery(model := seeded(Attention, 4, 1), (example(),))
    s.replay(folder / "recipe.json")
    for each in (s, fxs.Surgery(s.save(folder / f"rank{rank}.pt2"))):
        torch.testing.assert_close(each.module()(example()), model(example()))
    with fails("for inference"):
        s.module()(example().requires_grad_())


def ranks_decide_alike_on_different_clocks(rank, folder):
    model = seeded(lambda: nn.Sequential(nn.LayerNorm(24), Block()))
    s, clock = split(model), iter(range(1, 10**9))
    with pytest.MonkeyPatch.context() as patch:
        # What is timed later seems faster to one rank, and slower to the other.
        patch.setattr(
            "fxsurgery.timing.stopwatch._milliseconds", lambda *_: next(clock) ** (2 * rank - 1)
        )
        result = s.optimize(device="cpu")
    decisions = [(each.name, each.kept, each.reason) for each in result.decisions]
    assert decisions and job.exchange("a test", decisions) == [decisions] * 2
    torch.testing.assert_close(result.module()(example()), model(example()))


def a_dtensor_model_is_its_local_graph(rank, folder):
    model = seeded(lambda: nn.Sequential(nn.LayerNorm(24), Block()))
    expected = model(example())
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    parallel.parallelize_module(model[1], init_device_mesh("cpu", (2,)), plan)
    with torch.profiler.profile() as profile:
        s = fxs.Surgery(model, (example(),))
        for action in (passes.cleanup, passes.fuse_epilogue):
            assert s.apply(action).matches
    assert not [event for event in profile.events() if event.name.startswith("gloo:")]
    assert collectives_in(s.program) == ["all_reduce"] and "1.down" in s.program.modules
    assert s.original.weights["p_1_up_weight"].shape == (24, 24)
    torch.testing.assert_close(s.module()(example()), expected)


def a_rank_that_dies_ends_the_job(rank, folder):
    def dying(ids, scores):
        if rank and ids.shape[1] == 9:
            os._exit(0)
        return scores

    started, processors = time.monotonic(), transformers.LogitsProcessorList([dying])
    with fails("waited in vain"):
        generator(folder).generate(**GIVEN, max_new_tokens=8, logits_processor=processors)
    assert time.monotonic() - started < TIMEOUT
    assert not list(folder.glob(".*"))


def our_kernels_run_on_one_gpu(rank, folder):
    model = small("llama").cuda()
    s = fxs.Surgery.for_generation(model, max_length=24, batch=2)
    s.apply(passes.tensor_parallel(ranks=2))
    assert s.apply(passes.fuse_decode).matches
    report = s.verify()
    report.raise_if_failed()
    assert report.implementations["fxsurgery::decode_linear"] == "kernel"
    given = {name: each.cuda() for name, each in GIVEN.items()}
    texts = [each.generate(**given, max_new_tokens=8) for each in (s.module(), model)]
    assert torch.equal(*texts)
    with fails("Start the process group with NCCL"):
        s.module(cuda_graph=True)


CASES = {
    "cpu": [
        a_model_read_in_parts_generates_the_same_text,
        all_ranks_sample_the_first_ranks_tokens,
        one_rank_can_end_the_text,
        different_requests_are_an_error,
        ranks_that_do_not_fit_are_an_error,
        the_order_of_independent_work_may_differ,
        a_recipe_replays_and_a_share_is_saved,
        ranks_decide_alike_on_different_clocks,
        a_dtensor_model_is_its_local_graph,
        a_rank_that_dies_ends_the_job,
    ],
    "cuda": [our_kernels_run_on_one_gpu],
}


def run(rank, folder, device):
    faulthandler.enable()
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    outcomes = {}
    for case in CASES[device]:
        try:
            case(rank, folder)
            outcomes[case.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[case.__name__] = traceback.format_exc()
        (folder / f"rank{rank}.json").write_text(json.dumps(outcomes))
        if outcomes[case.__name__] != "passed":
            break  # The ranks may be out of step. Leaving tells the other.
    os._exit(0)


def main(folder, device="cpu"):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    if device == "cpu":  # Forked ranks share this work, and that of the imports.
        llama()[0].save_pretrained(folder / "llama")
        split(Attention(4, 1)).recipe.save(folder / "recipe.json")
    context = multiprocessing.get_context("fork" if device == "cpu" else "spawn")
    ranks = [context.Process(target=run, args=(rank, folder, device)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
