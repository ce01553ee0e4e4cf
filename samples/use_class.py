"""A class: check and compile once from samples, then execute into buffers of your own."""

import torch

import fusemm

device = "cuda" if torch.cuda.is_available() else "cpu"
m = 256
n = 512
k = 128
a = torch.randn(m, k, 1, dtype=torch.bfloat16, device=device)
b = torch.randn(n, k, 1, dtype=torch.bfloat16, device=device) / k**0.5
ab12 = torch.empty(m, n, 1, device=device)
c = torch.empty(m, n // 2, 1, dtype=torch.bfloat16, device=device)

op = fusemm.GemmSwigluSm100(a, b, ab12, c)
op.check_support()
op.compile()
op.execute(a, b, ab12, c, alpha=0.5)

up, gate = (0.5 * a[..., 0].float() @ b[..., 0].float().T).view(m, -1, 2, 32).unbind(2)
torch.testing.assert_close(c[..., 0], (up * torch.nn.functional.silu(gate)).flatten(1).bfloat16())
print(f"GemmSwigluSm100 matches torch on {device}")
