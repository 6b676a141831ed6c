"""What the kernels in Gluon, Triton's lower level, share. Its names differ between releases."""

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
load_by_tma = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store_by_tma = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


def descriptor_of(tensor: Tensor, block: list[int]) -> TensorDescriptor:
    swizzle = min(block[-1] * tensor.itemsize, 128)
    layout = gl.NVMMASharedLayout(swizzle, 8 * tensor.itemsize, len(block))
    return TensorDescriptor.from_tensor(tensor, block, layout)
