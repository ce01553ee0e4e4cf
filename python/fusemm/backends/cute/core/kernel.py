"""The shape that all our kernels share, and their one entry point."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import cutlass
from cutlass import Int32, cute

from ..isa.dsl import Scalar
from ..isa.instructions import BASELINE


class Geometry(NamedTuple):
    blocks: Scalar
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


class Footprint(NamedTuple):
    """The tile that a kernel's scheduler deals. A worker is a cluster of `blocks`, which takes `tiles` at a time."""

    rows: int
    columns: int
    epilogue_columns: int  # How many of them one warp's epilogue covers.
    tiles: int = 1
    blocks: int = 1


class Kernel(Protocol):
    """`args` maps names to addresses and sizes (Int64) and to scalars (Float32)."""

    def prepare(self, args: Mapping[str, Any]) -> tuple[Geometry, dict[str, Any]]:
        """Traced as host code. Returns the launch's geometry, and further arguments such as TMA descriptors."""

    def run(self, args: Mapping[str, Any]) -> None:
        """Traced as device code."""


@runtime_checkable
class SelfLaunching(Protocol):
    """A user's kernel, which is not called through our entry point."""

    def launch(self, args: Mapping[str, Any], stream: Any) -> None: ...


@dataclass(frozen=True)
class Baseline:
    """A kernel kept to SM80's instructions on any GPU, so that what older GPUs run can be checked on newer ones."""

    kernel: Kernel

    def prepare(self, args: Mapping[str, Any]) -> tuple[Geometry, dict[str, Any]]:
        return self.kernel.prepare(args)

    def run(self, args: Mapping[str, Any]) -> None:
        token = BASELINE.set(True)
        try:
            self.kernel.run(args)
        finally:
            BASELINE.reset(token)


class _Body:
    """Hides a kernel's fields from the DSL, which would spell them all into the symbol's name."""

    def __init__(self, kernel: Kernel, names: list[str]) -> None:
        self._kernel, self._names = kernel, names

    def __repr__(self) -> str:
        return type(self._kernel).__name__

    def __call__(self, values: Any) -> None:
        self._kernel.run(dict(zip(self._names, values, strict=True)))


@cute.kernel
def fusemm(body: cutlass.Constexpr, values: Any) -> None:
    body(values)


def launch(kernel: Kernel, args: dict[str, Any], stream: Any) -> None:
    if isinstance(kernel, SelfLaunching):
        kernel.launch(args, stream)
        return
    geometry, more = kernel.prepare(args)
    args = args | more
    fusemm(_Body(kernel, list(args)), tuple(args.values())).launch(
        grid=(Int32(geometry.blocks), 1, 1),
        block=(geometry.threads, 1, 1),
        cluster=(geometry.cluster, 1, 1) if geometry.cluster > 1 else None,
        smem=geometry.shared_bytes,
        min_blocks_per_mp=1,
        use_pdl=not isinstance(kernel, Baseline),
        stream=stream,
    )
