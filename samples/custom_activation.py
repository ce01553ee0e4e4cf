"""A gated activation that the catalogue lacks, fused into the GEMM."""

import torch

import fusemm
from fusemm import formula


@fusemm.epilogue(gated=True)
def softsign_glu(acc, slope: formula.Scalar = 1.0):
    gate, up = acc
    return up * gate * formula.reciprocal(1.0 + slope * abs(gate))


device = "cuda" if torch.cuda.is_available() else "cpu"
a, b = (torch.randn(rows, 128, 1, device=device, dtype=torch.bfloat16) for rows in (256, 2 * 192))
d = softsign_glu(a, b, slope=0.5)["d"]

gate, up = (a[..., 0].double() @ b[..., 0].double().T).chunk(2, dim=1)
torch.testing.assert_close(d[..., 0].double(), up * gate / (1 + 0.5 * gate.abs()), rtol=1e-2, atol=1e-2)
print(f"softsign GLU matches float64 on {device}")
