"""DeepGEMM's block-scaled FP8 products."""

import torch

from fusemm import QuantizedTensor

from .padding import padded, padded_groups

_BLOCK = 128
_SCALE_ROWS = 4  # TMA reads the tokens' scales in lines of 16 bytes.


def _owners(sizes: list[int], device: torch.device) -> torch.Tensor:
    """The expert of each padded row, and -1 for padding."""
    from_one = torch.repeat_interleave(torch.tensor(sizes, dtype=torch.int32)) + 1
    return (padded_groups(from_one, sizes, _BLOCK) - 1).to(device)


def product(values: torch.Tensor, scales: torch.Tensor, weight: QuantizedTensor, sizes: list[int] | None):
    """The call to time, whose result has padded rows. Without `sizes` the product is dense."""
    import deep_gemm

    deep_gemm.set_pdl(True)  # As vLLM runs it.

    def with_padding(x):
        return padded_groups(x, sizes, _BLOCK) if sizes else padded(x, _SCALE_ROWS, 0)

    def whole_blocks(codes):
        return padded(codes, _BLOCK).view(torch.float8_e4m3fn)

    # Scales that are not column-major would be transposed in every call.
    a = whole_blocks(with_padding(values.view(torch.uint8))), with_padding(scales).T.contiguous().T
    parts = weight.parts()
    b = whole_blocks(parts["values"].view(torch.uint8)), parts["scales"]
    out = torch.empty(len(a[0]), weight.shape[-2], dtype=torch.bfloat16, device=values.device)
    owners = _owners(sizes, values.device) if sizes else None

    def run():
        if sizes:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, out, owners)
        else:
            deep_gemm.fp8_gemm_nt(a, b, out)
        return out

    return run


def unpadded(result: torch.Tensor, rows: int, sizes: list[int] | None) -> torch.Tensor:
    return result[_owners(sizes, result.device) >= 0] if sizes else result[:rows]
