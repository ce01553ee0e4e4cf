"""Boxes of a global tensor, moved to and from swizzled shared memory by the tensor memory accelerator."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from .compat import AddressSpace, cache_policy
from .dsl import Scalar

TensorMap = tuple[Any, Any]  # The copy atom, and the tensor of its coordinates.

_ELEMENTS = {8: cutlass.Uint8, 16: cutlass.Uint16, 32: cutlass.Uint32}
_EVICT_FIRST = 0x12F0000000000000  # Results should not push operands out of L2: worth about 1% on an H200.
_OPS = {
    "load": cpasync.CopyBulkTensorTileG2SOp,
    "multicast": cpasync.CopyBulkTensorTileG2SMulticastOp,
    "store": cpasync.CopyBulkTensorTileS2GOp,
}


class Box:
    """`rows` lines of `width` elements; a line of 32, 64 or 128 bytes is swizzled accordingly."""

    def __init__(self, op: str, bits: int, width: int, rows: int) -> None:
        self.op = op
        self.element = _ELEMENTS[bits]
        self.shape = (width, rows)
        self._swizzle_bits = (width * bits // 128).bit_length() - 1 if width * bits <= 1024 else 0

    def _swizzle(self) -> Any:
        return cute.make_swizzle(self._swizzle_bits, 4, 3)

    def map(self, address: Scalar, extents: Sequence[Scalar], strides: Sequence[Scalar]) -> TensorMap:
        """On the host. The first axis is contiguous, and `strides` are those of the others."""
        pointer = cute.make_ptr(self.element, address, AddressSpace.gmem, assumed_align=16)
        shape = tuple(extent if isinstance(extent, int) else Int32(extent) for extent in extents)
        mX = cute.make_tensor(pointer, cute.make_layout(shape, stride=(1, *strides)))
        shared_layout = cute.make_composed_layout(self._swizzle(), 0, cute.make_layout(self.shape))
        atom, coordinates = cpasync.make_tiled_tma_atom(_OPS[self.op](), mX, shared_layout, self.shape)
        return atom, coordinates

    def copy(
        self, tensor_map: TensorMap, corner: Sequence[Scalar], shared: Scalar, barrier: Scalar = None, mask: Scalar = 0
    ) -> None:
        """A whole warp calls this for a load, and one thread for a store."""
        atom, mX = tensor_map
        pointer = cute.make_ptr(self.element, shared, AddressSpace.smem, assumed_align=128)
        sX = cute.make_tensor(cute.recast_ptr(pointer, self._swizzle()), cute.make_layout(self.shape))
        plane = cute.domain_offset(tuple(corner), mX)[(None, None) + (0,) * (len(corner) - 2)]
        gX = cute.local_tile(plane, self.shape, (0, 0))
        tXsX, tXgX = cpasync.tma_partition(
            atom, 0, cute.make_layout(1), cute.group_modes(sX, 0, 2), cute.group_modes(gX, 0, 2)
        )
        if self.op == "store":
            cute.copy(atom, tXsX, tXgX, cache_policy=cache_policy(_EVICT_FIRST))
            return
        receivers = {"mcast_mask": Int16(mask)} if self.op == "multicast" else {}
        done = cute.make_ptr(Int64, barrier, AddressSpace.smem, assumed_align=8)
        cute.copy(atom, tXgX, tXsX, tma_bar_ptr=done, **receivers)


def prefetch(tensor_map: TensorMap) -> None:
    cpasync.prefetch_descriptor(tensor_map[0])
