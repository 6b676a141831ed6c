"""Tracing from several threads, and interrupts in the middle of it."""

import contextlib
import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsurgery as fxs
from fxsurgery import adapters, demo, passes, progress
from fxsurgery.ir.lock import tracing_lock
from tests.support import assert_same, family_surgery, spell_swiglu

X = torch.randn(4, 8)


def together(*jobs):
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            return [future.result() for future in [pool.submit(job) for job in jobs]]
    finally:
        sys.setswitchinterval(usual)


def swiglu(a, b):
    return F.silu(a) * b


def test_two_threads_find_what_one_finds():
    def work():
        s, actions = family_surgery("Llama"), (passes.fuse_rms_norm, passes.fuse_rope)
        return [len(s.apply(each).matches) for each in (*actions, passes.replace_with_triton)]

    assert [work()] * 2 == together(work, work)


def test_threads_capture_compile_save_and_run_side_by_side(tmp_path):
    model = demo.MLP(8).eval()
    module, done = fxs.Surgery(model, (X,)).module(), threading.Event()
    expected = model(X)

    def whole_job(name):
        try:
            s = fxs.Surgery(demo.MLP(8).eval(), (X,))
            s.apply(spell_swiglu)
            s.summary()
            return len(fxs.Surgery(s.save(tmp_path / name)).program.nodes), len(s.steps[0].matches)
        finally:
            done.set()

    def compiled():
        backend = adapters.compile_backend(spell_swiglu, then="eager")
        return torch.compile(lambda a: swiglu(a, a), backend=backend)(X)

    def running():
        while not done.wait(0.002):
            assert_same(module(X), expected)

    jobs = (lambda: whole_job("a.pt2"), lambda: whole_job("b.pt2"), compiled, running)
    first, second, result, _ = together(*jobs)
    assert first == second == whole_job("c.pt2")
    assert_same(result, swiglu(X, X))


def lock_is_free():
    def take():
        with tracing_lock():
            pass

    thread = threading.Thread(target=take, daemon=True)
    thread.start()
    thread.join(20)
    return not thread.is_alive()


def test_a_compiled_function_and_a_module_run_without_the_lock():
    function = torch.compile(swiglu, backend=adapters.compile_backend(spell_swiglu, then="eager"))
    module = fxs.Surgery(swiglu, (X, X)).module()
    together(lambda: function(X, X))
    with ThreadPoolExecutor(1) as pool, tracing_lock(), tracing_lock():
        assert_same(*pool.submit(lambda: (function(X, X), module(X, X))).result(20))


def test_the_lock_is_free_while_a_search_reports_progress():
    s, free = fxs.Surgery(swiglu, (X, X)), []
    with progress.listening(lambda *_: free.append(lock_is_free())):
        s.apply(spell_swiglu)
    assert free and all(free)


def modes():
    """What a user's next cell would meet."""
    result = nn.Linear(8, 2)(X)
    return (
        (type(result), result.requires_grad, result.dtype, bool(result.isfinite().all())),
        (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        torch._ops._len_torch_dispatch_stack_pre_dispatch(),
        str(torch._C._dispatch_tls_local_include_set()),
        str(torch._C._dispatch_tls_local_exclude_set()),
        (torch.compiler.is_compiling(), torch.fx._symbolic_trace.is_fx_tracing()),
        (torch.backends.mkldnn.enabled, torch._C._is_torch_function_enabled()),
        (nn.Module.__call__, nn.Module.__getattr__, len(nn.modules.module._global_forward_hooks)),
        signal.getsignal(signal.SIGINT),
    )


def interrupted(work, interrupt, at):
    """Interrupt the work at one of the lines that enter or leave a block. Returns their number."""
    lines = 0

    def on_line(frame, event, _):
        nonlocal lines
        lines += event == "line"
        if event == "line" and lines == at:
            interrupt()
        return on_line

    def on_call(frame, *_):
        return on_line if frame.f_code.co_name in ("__enter__", "__exit__") else None

    usual = sys.gettrace()
    sys.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(usual)
    return lines


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def raising():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("stage", "interrupt"), [("apply", ctrl_c), ("apply", raising), ("capture", ctrl_c)]
)
def test_an_interrupt_leaves_no_mode_switched_on(stage, interrupt):
    model = demo.MLP(8).eval()
    program, expected = fxs.Surgery(model, (X,)).program, model(X)

    def work():
        s = fxs.Surgery(program) if stage == "apply" else fxs.Surgery(model, (X,))
        assert stage == "capture" or s.apply(spell_swiglu).matches

    work()
    before, lines = modes(), interrupted(work, interrupt, None)
    for at in range(1, lines * 9 // 10, lines // 15):
        with pytest.raises(KeyboardInterrupt):
            interrupted(work, interrupt, at)
        gc.collect(1)
        assert modes() == before, at
    assert lock_is_free() and torch.equal(model(X), expected)
    work()


def test_ctrl_c_waits_until_a_block_is_entered():
    events = []

    @contextlib.contextmanager
    def block():
        ctrl_c()
        try:
            events.append("entered")
            yield
        finally:
            events.append("left")

    with pytest.raises(KeyboardInterrupt), tracing_lock(), block(), tracing_lock():
        events.append("went on")
    assert events == ["entered", "left"]


def test_ctrl_c_stops_a_users_own_code_at_once():
    reached = []

    @fxs.rule(root="silu")
    def endless(at):
        ctrl_c()
        reached.append(at.node)

    s = fxs.Surgery(swiglu, (X, X))
    with pytest.raises(KeyboardInterrupt):
        s.apply(endless)
    assert not reached and not s.steps
