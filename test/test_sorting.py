"""The kernels that sort a router's choices, against NumPy's stable sort."""

from functools import partial

import numpy as np
import pytest
from oracle import F32
from test_limits import H100, steps_of
from test_streaming import Kernels

import fusemm
from fusemm.backends.cute.lowering import Lowering
from fusemm.engine.operation import Operation
from fusemm.program.steps import Route, View

RESULTS = {"ends": "int32", "sources": "int32", "sorted_weights": "float32", "places": "int32"}


@Operation
def SORT(call):
    def matrix(name):
        info = call.array(name)
        call.use(name)
        return View(name, info.dtype, (*info.shape, 1), (*info.strides, 0))

    ids = matrix("ids")
    experts = call.get("experts")
    for name, dtype in RESULTS.items():
        call.allocate(name, dtype, (experts if name == "ends" else ids.shape[0] * ids.shape[1],))
        call.output(name)
    call.program.steps.append(Route(ids, matrix("weights"), experts, *RESULTS))


def on_gpu(*case):
    return pytest.param("cuda", *case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("where", "tokens", "experts", "id_dtype"),
    [
        ("sm_80", 5501, 70, np.int64),
        on_gpu(701, 70, np.int64),
        on_gpu(5501, 1, np.int32),
        on_gpu(5501, 70, np.int64),
        on_gpu(200_001, 638, np.int32),
        on_gpu(5501, 639, np.int32),
    ],
)
def test_rows_are_in_the_order_of_a_stable_sort(where, tokens, experts, id_dtype):
    """A third of the choices crowd on two experts, and some name none. The ids are a slice of a wider array."""
    random = np.random.default_rng(0)
    wide = random.integers(-2, experts + 2, (tokens, 4)).astype(id_dtype)
    wide[:, 1] %= 2
    weights = random.random((tokens, 3), F32)
    kernels = Kernels(where)
    with kernels.running():
        found = SORT({"ids": kernels.lib.array(wide)[:, :3], "weights": kernels.lib.array(weights), "experts": experts})

    ids = wide[:, :3].ravel()
    is_here = (ids >= 0) & (ids < experts)
    order = np.argsort(np.where(is_here, ids, experts), kind="stable")
    wanted = {
        "ends": np.bincount(ids[is_here], minlength=experts).cumsum(),
        "sources": order // 3,
        "sorted_weights": weights.ravel()[order],
        "places": np.where(is_here, np.argsort(order), -1),
    }
    for name in RESULTS:
        np.testing.assert_array_equal(kernels.lib.numpy(found[name]), wanted[name], name)


@pytest.mark.parametrize(("tokens", "kernels"), [(100, ["SortChoices"]), (9000, ["CountChunks", "PlaceChunks"])])
def test_many_choices_are_sorted_in_chunks(tokens, kernels):
    x, w, ids = np.ones((tokens, 8), F32), np.ones((4, 8, 8), F32), np.zeros((tokens, 2), np.int32)
    route, *_ = steps_of(partial(fusemm.moe, x, w, w, ids, ids.astype(F32), activation="relu"))
    assert [type(launch.kernel).__name__ for launch in Lowering([route], H100).launches] == kernels
