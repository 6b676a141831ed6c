"""Run the launchers on CPU tensors, compiling each kernel for a GPU in place of launching it."""

from contextlib import contextmanager
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

from fxsurgery.kernels import launch as launching
from fxsurgery.kernels.attention import attention_launch
from fxsurgery.kernels.decode import linear_launch, overlap
from fxsurgery.kernels.gemm import experts
from fxsurgery.kernels.launch import Launch
from fxsurgery.kernels.rowwise import rowwise_launch
from fxsurgery.ops.launching import forget_prepared


@contextmanager
def compiling_for(capability):
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    compiled = []

    def compile_only(launch, *tensors):
        kernel, options = launch.kernel, launch.options
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound = bind(*tensors, *launch.scalars, **options)
        options, *source = kernel._pack_args(backend, options, *bound)
        kind = GluonASTSource if kernel.is_gluon() else ASTSource
        compiled.append(triton.compile(kind(kernel, *source), target, options.__dict__))

    forget_prepared()
    with (
        mock.patch.object(Launch, "__call__", compile_only),
        mock.patch.object(launching, "is_hopper", lambda _: capability == 90),
        mock.patch.object(attention_launch, "is_hopper", lambda _: capability == 90),
        mock.patch.object(linear_launch, "is_hopper", lambda _: capability == 90),
        mock.patch.object(experts, "is_hopper", lambda _: capability == 90),
        mock.patch.object(overlap, "is_hopper", lambda _: capability == 90),
        mock.patch.object(rowwise_launch, "is_hopper", lambda _: capability == 90),
    ):
        yield compiled
