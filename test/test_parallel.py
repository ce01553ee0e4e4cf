"""Expert parallelism against one device."""

import jax
import numpy as np
import plain
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from processes import python, torchrun
from ranks import case
from test_layers import in_jax

import fusemm

SETUPS = [("cpu", 2), ("cpu", 4), pytest.param("cuda", 1, marks=pytest.mark.gpu)]


@pytest.mark.parametrize(("device", "ranks"), SETUPS)
def test_torch_ranks_match_one_device(device, ranks):
    assert torchrun(ranks, "test/ranks.py", device).count("agrees") == ranks


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(("device", "ranks"), SETUPS)
def test_jax_shards_match_one_device(device, ranks, check_vma):
    mesh, split = Mesh(jax.devices(device)[:ranks], ("experts",)), PartitionSpec("experts")
    assert mesh.size == ranks
    first_shard_idle = np.arange(20 * ranks)[:, None] >= 20 * (ranks > 1)
    for reroute in (lambda ids: ids, lambda ids: ids % 2, lambda ids: np.where(first_shard_idle, ids, -1)):
        arrays, options = case(20 * ranks, reroute)

        @jax.shard_map(mesh=mesh, in_specs=split, out_specs=split, check_vma=check_vma)
        def sharded(given, options=options):
            return fusemm.jax.expert_parallel_moe(**given, **options, axis_name="experts")

        run, *given = in_jax(lambda **given: sharded(given), jax.device_put(arrays, NamedSharding(mesh, split)))
        found = jax.jit(run)(*given)
        run, *given = in_jax(
            lambda options=options, **given: fusemm.moe(**given, **options), jax.device_put(arrays, mesh.devices[0])
        )
        for name, wanted in jax.jit(run)(*given).items():
            plain.assert_close(name, found[name], wanted, 1e-4)


def test_the_host_back_end_needs_no_spare_thread_of_xlas():
    script = """if True:
        import faulthandler, jax, jax.numpy as jnp, fusemm
        faulthandler.dump_traceback_later(120, exit=True)
        x, w = jnp.ones((600, 512)), jnp.ones((256, 512))
        print(sum(int(jax.jit(fusemm.linear)(x + 1, w)[0, 0]) for _ in range(20)))"""
    printed = python("-c", script, PJRT_NPROC="1", JAX_NUM_CPU_DEVICES="1", JAX_PLATFORMS="cpu")
    assert str(20 * 2 * 512) in printed.split()


def test_data_parallel_weights_get_their_gradients_summed():
    mesh, (arrays, _) = Mesh(jax.devices("cpu"), ("data",)), plain.inputs("mlp", np.float32, (40,))
    x, *weights = jax.device_put(list(arrays.values()), NamedSharding(mesh, PartitionSpec()))
    specs = {"in_specs": (PartitionSpec("data"), PartitionSpec(), PartitionSpec()), "out_specs": PartitionSpec("data")}
    sharded = jax.grad(lambda w: jax.shard_map(fusemm.mlp, mesh=mesh, **specs)(x, w, weights[1]).sum())(weights[0])
    x, w_up, w_down = jax.device_put(list(arrays.values()), jax.devices("cpu")[0])
    plain.assert_close("w_up", sharded, jax.grad(lambda w: fusemm.mlp(x, w, w_down).sum())(w_up), 1e-4)
