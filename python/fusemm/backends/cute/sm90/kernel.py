"""Hopper's shell: a persistent, warp-specialised kernel that holds a K-loop.

Warpgroup 0 produces: it finds each tile, queues it and fills the stages (`producer.py`). Warpgroups 1 and 2 consume:
the K-loop, then the epilogue, warp by warp.

  stage full   one arrival with the TMA bytes, plus one from each copying thread
  stage empty  one arrival from each warp that read it, in every block of the cluster
  stage lent   in some configs, one more after each tile, unfilled: the epilogue stores through it
  turn         ping-pong only: a warpgroup starts its MMAs once the other has reached its last stage
"""

from dataclasses import dataclass

from ..core.arguments import TileArgs
from ..core.barriers import BorrowedStage, Stages
from ..core.constants import CONSUMER_WARPS
from ..core.kernel import Footprint, Geometry, TensorMaps
from ..core.scheduler import Tile
from ..core.tile_queue import TileCounter, TileQueue
from ..epilogue.driver import EpilogueDriver
from ..epilogue.tensor_io import subtile_maps
from ..isa import instructions as isa
from ..isa import tma
from ..isa.dsl import Scalar, branches, ptx, shared_base, when
from ..operands.passes import stages_per_pass, tensor_maps
from ..spec import GemmSpec
from .config import Config
from .k_loops.addends import addend_passes, with_addend_stages
from .k_loops.protocol import CONSUMER_THREADS, PRODUCER_THREADS, TURN_BARRIER, Consumer, KLoop, passes_of
from .producer import PRODUCER_WARPS, Producer, Roles

# Of a producer's thread and of a consumer's.
_REGISTERS = (40, 232)
_REGISTERS_WITH_COPIES = (56, 224)


@dataclass(frozen=True)
class HopperGemm:
    k_loop: KLoop

    Args = TileArgs

    def __post_init__(self) -> None:
        if reason := self.k_loop.unsupported_reason():
            raise ValueError(f"{self.config}: {reason}")

    @property
    def spec(self) -> GemmSpec:
        return self.k_loop.spec

    @property
    def config(self) -> Config:
        return self.k_loop.config

    @property
    def shared_bytes(self) -> int:
        return self.k_loop.memory.total_bytes

    @property
    def footprint(self) -> Footprint:
        shape = self.k_loop.shape
        cluster = self.config.cluster
        return Footprint(shape.m, shape.columns, self.k_loop.epilogue_columns, tiles=cluster, blocks=cluster)

    def prepare(self, args: TileArgs) -> tuple[Geometry, TensorMaps]:
        addends = [addend.loaders for addend in addend_passes(self.k_loop)]
        maps = tensor_maps([*passes_of(self.k_loop), *addends], args)
        maps |= subtile_maps("load", self.spec.epilogue, args)
        maps |= subtile_maps("store", self.spec.epilogue, args, self.k_loop.memory.staging.together)
        maps |= self.k_loop.tensor_maps(args)
        return Geometry(args.blocks, PRODUCER_THREADS + CONSUMER_THREADS, self.shared_bytes, self.config.cluster), maps

    def run(self, args: TileArgs) -> None:
        config = self.config
        memory = self.k_loop.memory
        roles = Roles.of(self.k_loop)
        warp = isa.warp_index()
        control = isa.settled(shared_base() + memory.control_offset)
        queue = TileQueue(control, CONSUMER_WARPS + roles.queue_readers, roles.scheduling.start)
        counter = TileCounter(control + TileQueue.bytes, config.cluster, roles.scheduling, args.order)
        stages = Stages(control + TileQueue.bytes + TileCounter.bytes, memory.stages, config.cluster, config.lends)
        with when(warp == 0):
            queue.initialize()
            counter.initialize()
            stages.initialize(producers=roles.arrivals, consumers=4 * config.warpgroups_per_tile)
            ptx("fence.mbarrier_init.release.cluster;")
        with when(warp == 1):
            for tensor_map in args.maps.values():
                tma.prefetch(tensor_map)
        isa.publish_barriers(config.cluster)
        isa.await_earlier_kernels(args.order.admits_next)
        copies_values = not all(loader.tma_bytes for loader in passes_of(self.k_loop)[0])
        producer_registers, consumer_registers = _REGISTERS_WITH_COPIES if copies_values else _REGISTERS
        for producing in branches(warp < PRODUCER_WARPS):
            if producing:
                isa.set_registers(producer_registers)
                Producer(self.k_loop, args, queue, counter, stages, warp).run()
            else:
                isa.set_registers(consumer_registers)
                self._consume(args, queue, stages, warp - PRODUCER_WARPS)

    def _consume(self, args: TileArgs, queue: TileQueue, stages: Stages, warp: Scalar) -> None:
        k_loop = self.k_loop
        memory = k_loop.memory
        pingpong = self.config.pingpong
        k_loop.set_up(warp)
        warpgroup = warp >> 2
        shared = shared_base() + memory.epilogue_offset
        driver = EpilogueDriver(
            self.spec.epilogue, memory.staging, args, shared, warp, CONSUMER_WARPS, k_loop.epilogue_columns
        )
        borrowed = BorrowedStage(stages, driver.await_slots) if self.config.lends else None
        consumer = Consumer(args, warp, stages, driver, borrowed, takes_turns=pingpong)
        if pingpong:
            with when(warpgroup == 1):
                isa.arrive_threads(TURN_BARRIER, CONSUMER_THREADS)
        for tile in queue.each():
            for mine in branches(queue.turn == warpgroup) if pingpong else [True]:
                if mine:
                    self._work(consumer, tile)
                else:
                    own_stages = stages_per_pass(k_loop.shape, tile) * len(passes_of(k_loop))
                    stages.skip(with_addend_stages(own_stages, k_loop, args))
        if borrowed:
            borrowed.give_back()
        driver.close()

    def _work(self, consumer: Consumer, tile: Tile) -> None:
        strips = self.k_loop.strips(tile, consumer.warp)
        finish = consumer.driver.begin(*strips)
        fetch = self.k_loop.multiply(consumer, tile, strips)
        if consumer.borrowed:
            stage_bytes = self.k_loop.memory.layout.operand_bytes
            consumer.driver.store_memory = shared_base() + consumer.borrowed.take() * stage_bytes
        finish(fetch)
