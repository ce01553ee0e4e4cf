"""Trains a small mixture of experts, router included, in PyTorch under bf16 autocast."""

import torch

import fusemm

device = "cuda" if torch.cuda.is_available() else "cpu"
hidden = 32
inner = 64
experts = 4
top_k = 2
torch.manual_seed(0)


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(hidden, experts)
        self.w_up = torch.nn.Parameter(torch.randn(experts, 2 * inner, hidden) / hidden**0.5)
        self.w_down = torch.nn.Parameter(torch.randn(experts, hidden, inner) / inner**0.5)

    def forward(self, x):
        scores, ids = self.router(x).topk(top_k)
        return fusemm.moe(x, self.w_up, self.w_down, ids, scores.softmax(-1))


model = Mixture().to(device)
losses = []
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(150):
    x = torch.randn(256, hidden, device=device)
    with torch.autocast(device, torch.bfloat16):
        loss = (model(x) - x * x.roll(1, 1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} on {device}")
raise SystemExit(int(not losses[-1] < losses[0] / 4))
