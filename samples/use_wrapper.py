"""A wrapper: it allocates the results. Groups have any size, and their offsets stay on the device."""

import torch

import fusemm

device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = [100, 0, 37, 300]
n = 512
k = 128
rows = sum(sizes)
experts = len(sizes)
a = torch.randn(rows, k, 1, dtype=torch.bfloat16, device=device)
weights = torch.randn(experts, n, k, dtype=torch.bfloat16, device=device) / k**0.5
prob = torch.rand(rows, 1, 1, device=device)

result = fusemm.grouped_gemm_glu_wrapper_sm100(
    a,
    sfa_tensor=None,
    padded_offsets=torch.tensor(sizes, device=device).cumsum(0).int(),
    alpha_tensor=torch.ones(experts, device=device),
    b_tensor=weights.permute(1, 2, 0),
    prob_tensor=prob,
)

z = torch.cat([part.float() @ w.float().T for part, w in zip(a[..., 0].split(sizes), weights, strict=True)])
gate, up = z.view(rows, -1, 2, 32).unbind(2)
expected = (torch.nn.functional.silu(gate) * up * prob).flatten(1)
torch.testing.assert_close(result["d_tensor"][..., 0], expected.bfloat16())
print(f"grouped_gemm_glu_wrapper_sm100 matches torch on {device}")
