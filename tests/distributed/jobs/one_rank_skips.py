import torch
import torch.distributed as dist
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.body(x)
        if dist.get_rank() == 0:  # @cause
            x = self.head(x)
        return x


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Model())
for _ in range(3):
    model(torch.randn(3, 4)).sum().backward()
