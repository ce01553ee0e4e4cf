"""`APIBase`, `TensorDesc`, `TupleDict`, the adapters and dtypes."""

import gc
import logging
import weakref

import cases
import cutlass
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from libraries import Numpy, library

import fusemm
from fusemm import api_base
from fusemm import tensor_adapter as adapter
from fusemm.datatypes import _convert_to_cutlass_data_type


class Counting(fusemm.APIBase):
    def __init__(self, supported=True):
        super().__init__()
        self.supported, self.calls = supported, []

    def check_support(self):
        self.calls.append("check")
        self._is_supported = self.supported
        return self.supported

    def compile(self):
        self._ensure_support_checked()
        self.calls.append("compile")
        self._compiled_kernel = object()

    def execute(self, value):
        return value


def test_api_base_contract():
    with pytest.raises(TypeError):
        fusemm.APIBase()
    op = Counting()
    assert (op(1), op(2), op.calls) == (1, 2, ["check", "compile"])
    with pytest.raises(AssertionError):
        Counting(supported=False).compile()


def test_api_base_checks():
    op, x = Counting(), torch.zeros(2, 3)
    assert op._check_tensor_shape(x, [(1,), (2, 3)], "x") == (2, 3)
    assert op._check_tensor_stride(x, (3, 1), (1, 0), "x") == ((3, 1), (1, 0))
    assert op._check_dtype(x, [torch.half, torch.float], "x") == torch.float and op._check_dtype(None, 1, "x") is None
    assert op._check_dtype(np.zeros(1, "float32"), cutlass.Float32, "x") == np.float32
    for check, wrong in (
        (op._check_tensor_shape, (3, 2)),
        (op._check_tensor_stride, (1, 2)),
        (op._check_dtype, torch.half),
    ):
        with pytest.raises(ValueError, match=r"^x (tensor shape|tensor stride|dtype) mismatch"):
            check(x, wrong, name="x")
    assert op._unpad_tensor_to_ndim(op._pad_tensor_to_ndim(x, 4, "x"), 3, "x").shape == (2, 3, 1)


def test_classes_warn_once_and_keep_no_sample(caplog):
    api_base._reset_experimental_api_warning_registry()
    samples = [np.zeros(shape, "float16") for shape in ((8, 8, 1), (64, 8, 1), (8, 64, 1), (8, 32, 1))]
    with caplog.at_level(logging.WARNING):
        ops = [fusemm.GemmSwigluSm100(*samples) for _ in range(2)]
    assert caplog.messages == ["GemmSwigluSm100 is an experimental API"]
    with pytest.raises(RuntimeError, match=r"not compiled; call compile\(\) first"):
        ops[0].execute(*samples)
    alive = weakref.ref(samples.pop())
    gc.collect()
    assert alive() is None and ops[0].check_support()


def test_a_descriptor_stands_for_a_sample_and_is_not_doubled_twice():
    fusion, arguments = cases.dense("gemm_amax", "nvfp4")
    lib = library("torch-cpu")
    values = lib.arguments(fusion, arguments)[0]
    tensors = [values[f"{name}_tensor"] for name in ("a", "b", "sfa", "sfb")]
    results = {"c_tensor": torch.empty(200, 320, 1), "amax_tensor": torch.zeros(1, 1, 1)}
    descs = [Counting()._make_tensor_desc(Counting()._make_tensor_desc(x)) for x in (*tensors, *results.values())]
    assert (descs[0].shape, descs[0].stride[:2]) == ((200, 160, 1), (160, 1))
    fusemm.GemmAmaxSm100(*descs, sf_vec_size=16)(*tensors, *results.values())
    oracle.check(fusion, arguments, lib.results(fusion, arguments, results, {}))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_tensor_desc_follows_torch(shape, data):
    x = torch.empty(shape).permute(data.draw(st.permutations(range(len(shape)))))
    desc, axis = Counting()._make_tensor_desc(x), st.integers(-len(shape) - 2, len(shape) + 1)
    target = data.draw(st.lists(st.sampled_from([-1, 1, 2, 3, 4, 6]), min_size=1, max_size=4))
    for method, arguments in (
        ("view", target),
        ("transpose", [data.draw(axis), data.draw(axis)]),
        ("contiguous", []),
        ("squeeze", []),
        ("squeeze", [data.draw(axis)]),
        ("unsqueeze", [data.draw(axis)]),
    ):
        try:
            wanted = getattr(x, method)(*arguments)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                getattr(desc, method)(*arguments)
            continue
        found = getattr(desc, method)(*arguments)
        assert found.shape == wanted.shape and found.is_contiguous() == wanted.is_contiguous()
        assert all(n == 1 or a == b for n, a, b in zip(found.shape, found.stride, wanted.stride(), strict=True))


def test_tensor_desc_is_a_checked_value():
    desc = fusemm.TensorDesc(torch.half, [2, 3], [3, 1], [1, 0], "cpu")
    assert desc.device == torch.device("cpu") and len(desc) == 2 and desc.size(-1) == 3
    assert len({desc, desc.permute(0, 1), desc.permute((1, 0))}) == 2
    with pytest.raises(ValueError, match="stride_order"):
        fusemm.TensorDesc(torch.half, (2, 3), (3, 1), (0, 0), "cpu")
    with pytest.raises(RuntimeError):
        desc.as_strided((2,), (1,), 1)
    assert desc.view(1, 2, 3, 1).contiguous(torch.channels_last).stride == (6, 1, 2, 2)


def test_tuple_dict():
    result = fusemm.TupleDict(c=1, amax=None)
    result["later"] = 3
    assert list(result) == [1, None] and result[0] == result["c"] == 1 and "c" in result and 1 not in result
    assert dict(result) == {**result} == {"c": 1, "amax": None, "later": 3}
    for index in (-1, 2):
        with pytest.raises(IndexError):
            result[index]


@pytest.mark.parametrize("spelling", [torch.bfloat16, "bfloat16", ml_dtypes.bfloat16, jnp.bfloat16, cutlass.BFloat16])
def test_dtype_spellings(spelling):
    assert _convert_to_cutlass_data_type(spelling) is cutlass.BFloat16
    assert adapter.framework_dtype(spelling, "torch") is torch.bfloat16
    assert adapter.framework_dtype(spelling, "jax") == ml_dtypes.bfloat16


def test_unknown_dtypes_and_fp4():
    assert _convert_to_cutlass_data_type("uint8", True) is _convert_to_cutlass_data_type(torch.float4_e2m1fn_x2)
    for wrong in (None, "float4_e2m1fn_x2", torch.complex64, object()):
        with pytest.raises(ValueError, match="Unsupported"):
            _convert_to_cutlass_data_type(wrong)


def test_adapter_functions():
    arrays = {"torch": torch.ones(2, 3), "jax": jnp.ones((2, 3)), "numpy": np.ones((2, 3))}
    for name, x in arrays.items():
        assert adapter.detect_framework(x) == name and adapter.get_strides(x) == (3, 1)
        assert adapter.to_host_list(x) == [1] * 6 and adapter.get_shape(adapter.pad_to_ndim(x, 3)) == (2, 3, 1)
    assert adapter.detect_framework([1]) == "unknown" and str(adapter.get_device(arrays["numpy"])) == "cpu"
    assert adapter.get_data_ptr(arrays["jax"]) == arrays["jax"].unsafe_buffer_pointer()
    assert adapter.canonicalize_unit_dim_strides((4, 1, 2), (2, 9, 1)) == (2, 8, 1)
    assert int(adapter.default_stream("jax")) == 0
    for name in ("torch", "jax"):
        assert adapter.allocate_byte_workspace(name, 0, adapter.get_device(arrays[name])).shape == (1,)


class Capsule:
    """An array of some other library, which offers DLPack and nothing else."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


class CapsuleAdapter(adapter.DLPackAdapter):
    name = "capsule"

    def matches(self, tensor):
        return type(tensor) is Capsule

    def empty(self, dtype, shape, strides, device):
        return Capsule(torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=str(device)))


def test_another_library_plugs_in(where):
    class Stranger(Capsule):
        pass

    class Capsules(Numpy):
        def array(self, x):
            return Capsule(library(f"torch-{where}").array(x))

        def numpy(self, x):
            return library(f"torch-{where}").numpy(x._tensor)

    with pytest.raises(ValueError, match=r"a_tensor .*Unsupported tensor framework 'unknown'"):
        fusemm.gemm_swiglu_wrapper_sm100(Stranger(None), Stranger(None))
    adapter.register(CapsuleAdapter())
    for fusion, arguments in (cases.dense("gemm_swiglu", "bf16"), cases.grouped("grouped_gemm_dglu", "bf16")):
        oracle.check(fusion, arguments, Capsules().run(fusion, arguments))
