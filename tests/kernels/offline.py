"""Run the launchers on CPU tensors, compiling each kernel for a GPU in place of launching it."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from fxsurgery.kernels import attention_launch, rope, rowwise_launch, scaled_matmul


@contextmanager
def compiling_for(capability):
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    compiled = []

    def compile_only(kernel, grid, *args, **options):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, options, *bind(*args, **options))
        compiled.append(triton.compile(ASTSource(kernel, *source), target, options.__dict__))

    with ExitStack() as stack:
        for module in (attention_launch, rope, rowwise_launch, scaled_matmul):
            stack.enter_context(mock.patch.object(module, "launch", compile_only))
        stack.enter_context(
            mock.patch.object(attention_launch, "is_hopper", lambda _: capability == 90)
        )
        yield compiled
