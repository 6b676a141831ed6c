"""Faults that show only at other sizes, or on later calls of a stateful model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fxsurgery as fxs
from fxsurgery import passes
from fxsurgery.verify import bounds, sizes
from fxsurgery.verify.float64 import rehearsing
from tests.verify.planted import with_kernel

aten = torch.ops.aten

# ---------------------------------------------------------------------------------------- sizes


def verdict_on(old, new, example, size, accuracy="rounding"):
    s = fxs.Surgery(old, (example,), dynamic_shapes=({0: size},))
    assert s.apply(fxs.rule(pattern=old, accuracy=accuracy)(new)).matches
    (verdict,) = s.verify().verdicts
    return verdict


def doubled(x):
    return x * 2


def wrong_if(condition):
    return with_kernel(doubled, lambda x: x * (3 if condition(len(x)) else 2))


@pytest.mark.parametrize(
    ("condition", "size"),
    [
        (lambda n: n > 4000, Dim("n", max=4096)),
        (lambda n: n > 65536, Dim("n")),
        (lambda n: n == 50_000, Dim("n", max=50_000)),
        (lambda n: n % 64 == 0, Dim("n", max=100)),
        (lambda n: n % 128 == 127, Dim("n")),
        (lambda n: n % 32 == 1, Dim("n", max=4096)),
        (lambda n: n < 4, Dim("n", min=3)),
        (lambda n: n > 500, 4 * Dim("quarter", max=128)),
    ],
    ids=["far", "unbounded", "last", "whole tiles", "under a tile", "over", "least", "derived"],
)
def test_a_kernel_that_is_wrong_at_some_sizes(condition, size):
    verdict = verdict_on(doubled, wrong_if(condition), torch.randn(8, 4), size)
    assert "on another size" in verdict.reason


@pytest.mark.parametrize("accuracy", ["rounding", "lossy"])
def test_sizes_far_from_the_example(accuracy, tmp_path):
    def first_64(x):
        return (x * (torch.arange(x.shape[0]) < 64)).sum() * 2

    size, example = Dim("n", min=2, max=4096), torch.rand(8)
    verdict = verdict_on(lambda x: x.sum() * 2, first_64, example, size, accuracy)
    assert "on another size, [4096]" in verdict.reason
    script = verdict.write_script(tmp_path / "bug.py")
    with pytest.raises(AssertionError, match="relative error"):
        exec(script.read_text(), {"__file__": str(script)})


def test_far_sizes_keep_to_the_bound_on_memory(monkeypatch):
    seen = []

    def outer(x):
        return (x[:, None] * x).sum(0)

    def kernel(x):
        seen.append(len(x))
        return outer(x)

    monkeypatch.setattr(sizes, "MOST_ELEMENTS", 1 << 19)
    assert verdict_on(outer, with_kernel(outer, kernel), torch.randn(8), Dim("n", max=10**6)).ok
    assert max(seen) == 513


def test_far_sizes_keep_to_the_guards_and_to_what_the_model_takes():
    table = torch.randn(300, 4)

    def model(x):
        assert x.shape[0] % 6 == 0
        return doubled(x + table[torch.arange(x.shape[0])])

    for condition, ok in ((lambda n: n % 6, True), (lambda n: n > 200, False)):
        s = fxs.Surgery(model, torch.randn(12, 4), dynamic_shapes=({0: Dim.DYNAMIC},))
        s.apply(fxs.rule(pattern=doubled)(wrong_if(condition)))
        assert [(v.ok, v.notes) for v in s.verify().verdicts] == [(ok, ())]


def test_a_size_that_is_the_sum_of_two():
    def model(whole, head, tail):
        return F.silu(whole) * whole + torch.cat([head, tail])

    args = torch.randn(7, 8), torch.randn(3, 8), torch.randn(4, 8)
    s = fxs.Surgery(model, args, dynamic_shapes=({0: Dim.DYNAMIC},) * 3)
    s.apply(passes.replace_with_triton)
    report = s.verify()
    assert report.ok and any("another size" in tried for tried in report.verdicts[0].tried)
    assert repr(s.verify()) == repr(report)


def attention_over_a_past(q, k, v, new):
    return F.scaled_dot_product_attention(q, torch.cat([k, new], 2), torch.cat([v, new], 2))


@pytest.mark.parametrize(
    ("model", "lengths"),
    [
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v), (5, 7, 7)),
        (attention_over_a_past, (5, 7, 7, 3)),
    ],
    ids=["given", "joined"],
)
def test_sizes_that_must_agree(model, lengths):
    args = tuple(torch.randn(2, 2, length, 8) for length in lengths)
    reports = set()
    for _ in range(2):
        shapes = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC},) * len(args)
        s = fxs.Surgery(model, args, dynamic_shapes=shapes)
        assert s.apply(passes.decompose_sdpa).matches
        report = s.verify()
        assert report.ok
        reports.add(repr(report))
    assert len(reports) == 1
    longer = [torch.randn(3, 2, length + 4, 8) for length in lengths]
    torch.testing.assert_close(s.module()(*longer), model(*longer))


def test_keys_and_values_stay_equally_many():
    def model(q, k, v):
        return doubled(F.scaled_dot_product_attention(q, k, v))

    args = tuple(torch.randn(2, 2, length, 8) for length in (5, 7, 7))
    s = fxs.Surgery(model, args, dynamic_shapes=({2: Dim.DYNAMIC},) * 3)
    moved = sizes.Sizes(s.program, (args, {}))
    far = (each[:2] for each in moved.far({"all": list(s.program.names)}))
    tried = [inputs[0] for _, inputs in (*moved.nearby(), *moved.ones(), *far)]
    assert all(k.shape == v.shape for _, k, v in tried)
    assert {(q.shape[2], k.shape[2]) for q, k, _ in tried} >= {(1, 7), (5, 1), (256, 7), (5, 256)}


# ---------------------------------------------------------------------------------------- state


class Log(nn.Module):
    """Writes at a counter of its own, or where it is told."""

    def __init__(self, length=8, ring=False):
        super().__init__()
        self.ring = ring
        self.register_buffer("rows", torch.zeros(length, 4))
        self.register_buffer("used", torch.zeros(1, dtype=torch.long))

    def forward(self, x, at=None):
        if at is None:
            at = self.used % len(self.rows) if self.ring else self.used.clone()
            self.used.add_(1)
        self.rows.index_copy_(0, at.abs(), x)
        return self.rows.sum(0)

    def read(self, x):
        return doubled(self.used).clamp(max=2) + x


def with_writes_at(s, position):
    write = next(n for n in s.program.graph.nodes if "index_" in str(n.target))
    rows, at, x = write.all_input_nodes

    def new(rows, at, x):
        return torch.where(torch.arange(len(rows))[:, None] == position(at), x, rows)

    rule = fxs.rule(root=write.target)(lambda c: c.replace(new, rows, at, x))
    assert s.apply(rule, entry=s.program.entry).matches
    return s.verify()


@pytest.mark.parametrize("told", [False, True], ids=["counter", "argument"])
@pytest.mark.parametrize(
    ("position", "found_on"),
    [
        (lambda at: at, None),
        (lambda at: at * 0, "call 2 of a run"),
        (lambda at: at % 16, "call 17 of a run"),
        (lambda at: at.clamp(max=998), "a call at position 999"),
    ],
    ids=["right", "always row 0", "wraps early", "misses the last row"],
)
def test_state_moves_between_calls(position, found_on, told, tmp_path):
    model, args = Log(1000).eval(), (torch.randn(1, 4), *[torch.tensor([0])] * told)
    report = with_writes_at(fxs.Surgery(model, args), position)
    assert report.ok == (found_on is None) and not report.notes
    assert not model.rows.any() and model.used == 0
    if found_on:
        assert f"on {found_on}" in report.failures[0].reason
        script = report.failures[0].write_script(tmp_path / "bug.py")
        with pytest.raises(AssertionError, match="relative error"):
            exec(script.read_text(), {"__file__": str(script)})


def test_a_ring_buffer_is_followed_round():
    s = fxs.Surgery(Log(ring=True).eval(), torch.randn(1, 4))
    s.replace("remainder", lambda used: used.clamp(max=7))
    assert not s.verify().ok


def test_a_cache_that_is_full_ends_the_run():
    assert not with_writes_at(fxs.Surgery(Log().eval(), torch.randn(1, 4)), lambda at: at).notes
    report = with_writes_at(fxs.Surgery(Log(1).eval(), torch.randn(1, 4)), lambda at: at)
    assert report.ok and "cut short" in report.notes[0]


def test_state_goes_from_entry_to_entry():
    s = fxs.Surgery(Log().eval(), entries={"forward": torch.randn(1, 4), "read": torch.randn(4)})
    s.apply(fxs.rule(pattern=lambda n: n.clamp(max=2))(lambda n: n * 1), entry="read")
    (failure,) = s.verify().failures
    assert failure.entry == "read"
    assert "on call 4 of a run" in failure.reason or "thresholds" in failure.reason


class Decoder(nn.Module):
    """``prefill`` starts the cache again. Neither entry may pass its end."""

    def __init__(self, length):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.register_buffer("rows", torch.zeros(length, 4))
        self.register_buffer("used", torch.zeros((), dtype=torch.long))

    def prefill(self, ids):
        self.used.zero_()
        return self.decode(ids)

    def decode(self, ids):
        self.rows.index_copy_(0, (self.used + torch.arange(len(ids))).abs(), self.embed(ids))
        self.used.add_(len(ids))
        return self.rows.sum(0)


@pytest.mark.parametrize(
    ("length", "position", "found_on"),
    [
        (12, lambda at: at, None),
        (1000, lambda at: at, None),
        (1000, lambda at: at % 8, "of a run"),
        (1000, lambda at: at.clamp(max=998), "a call at position 999"),
    ],
    ids=["right to the end", "right", "wraps early", "misses the last row"],
)
def test_decoding_goes_on_from_a_prefill_to_the_end_of_the_cache(length, position, found_on):
    entries = {"decode": torch.tensor([9]), "prefill": torch.arange(4)}
    s = fxs.Surgery(Decoder(length).eval(), entries=entries)
    report = with_writes_at(s, position)
    assert report.ok == (found_on is None) and not report.notes
    assert found_on is None or found_on in report.failures[0].reason


def test_a_loss_that_piles_up_in_state_counts():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(4))

        def forward(self, x):
            return self.total.mul_(x.exp()).clone()

    s = fxs.Surgery(Sum().eval(), torch.zeros(4))
    s.replace("exp", lambda x: x.exp() * 1.01, accuracy="lossy")
    assert "call 3 of a run" in s.verify(min_sqnr_db=35).failures[0].reason


# ---------------------------------------------------------------------------- indices on a GPU

TABLE = torch.randn(5, 3)
INDEXING = {
    "embedding": lambda i: F.embedding(i, TABLE),
    "index": lambda i: TABLE[i],
    "second axis": lambda i: TABLE[:, i],
    "after a mask": lambda i: TABLE[torch.arange(5) == 1, i],
    "gather": lambda i: TABLE.gather(1, i[None]),
    "index_copy": lambda i: TABLE.index_copy(0, i, TABLE[:1]),
    "index_put": lambda i: TABLE.index_put((i,), TABLE[:1]),
    "scatter": lambda i: TABLE.scatter(0, i[None], 1.0),
    "take": lambda i: TABLE.take(i * 4),
    "cross_entropy": lambda i: F.cross_entropy(TABLE[:1], i),
}


@pytest.mark.parametrize("name", INDEXING)
def test_the_guard_refuses_just_what_the_operator_would(name):
    program = fxs.Surgery(INDEXING[name], torch.tensor([0])).program
    guarded = rehearsing(torch.device("cpu"))
    guarded.checks = True
    for index in range(-6, 7):
        at = torch.tensor([index])
        try:
            expected = INDEXING[name](at)
        except (IndexError, RuntimeError):
            with pytest.raises(fxs.SurgeryError) as raised:
                guarded.run(program.graph_module, program.flat_inputs(((at,), {})))
            assert isinstance(raised.value.__cause__, bounds.Unsafe)
        else:
            (result,) = guarded.run(program.graph_module, program.flat_inputs(((at,), {})))
            assert torch.equal(result, expected)


@pytest.mark.gpu
def test_made_up_positions_do_not_end_a_gpu_process():
    table = torch.randn(40, 4)

    def model(x):
        return doubled(x + F.embedding(torch.arange(x.shape[0]), table))

    s = fxs.Surgery(model, torch.randn(12, 4), dynamic_shapes=({0: Dim.DYNAMIC},))
    s.apply(fxs.rule(pattern=doubled)(lambda x: x + x))
    assert s.verify(device="cuda").ok
    for args in ((), (torch.tensor([0]),)):
        s = fxs.Surgery(Log().eval(), (torch.randn(1, 4), *args))
        assert with_writes_at(s, lambda at: at).ok
        s.undo()
        assert "on call 2 of a run" in with_writes_at(s, lambda at: at * 0).failures[0].reason
    s = fxs.Surgery(lambda i: table[i], torch.arange(8))
    s.replace("index", lambda table, i: table[i + 1])
    assert not s.verify(device="cuda").ok
    torch.cuda.synchronize()
