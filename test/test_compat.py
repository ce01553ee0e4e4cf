"""The differences between CuTeDSL releases."""

from types import SimpleNamespace

import pytest

from fusemm.backends.cute.isa import compat

VALUE, RESULT = SimpleNamespace(type="i32"), object()


def with_result_type(res, op, ptr, a, *, syncscope=None, loc=None, ip=None):
    return RESULT, locals()


def without_result_type(op, ptr, a, *, syncscope=None, loc=None, ip=None):
    return RESULT, locals()


@pytest.mark.parametrize(("function", "leading"), [(with_result_type, {"res": "i32"}), (without_result_type, {})])
def test_atomicrmw_serves_both_signatures(monkeypatch, function, leading):
    monkeypatch.setattr(compat.nvvm, "atomicrmw", function)
    result, seen = compat.atomicrmw("max", "pointer", VALUE, syncscope="gpu", loc="here", ip="there")
    assert result is RESULT
    assert seen == leading | {
        "op": "max",
        "ptr": "pointer",
        "a": VALUE,
        "syncscope": "gpu",
        "loc": "here",
        "ip": "there",
    }


def test_a_signature_that_cannot_be_inspected(monkeypatch):
    monkeypatch.setattr(compat.nvvm, "atomicrmw", max)
    with pytest.raises(RuntimeError, match=r"nvvm.atomicrmw cannot be inspected.*4\.5 to 4\.9"):
        compat.atomicrmw("max", "pointer", VALUE)


def test_an_unsupported_release_is_told_the_range():
    with pytest.raises(RuntimeError, match=r"has no cute.runtime.load_module.*4\.5 to 4\.9"):
        compat.check_installed(SimpleNamespace(make_rmem_tensor=print))
