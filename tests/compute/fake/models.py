"""Small models of each kind that export has to handle, with inputs for them."""

import torch
from torch import nn


class Indexer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8)
        self.register_buffer("order", torch.tensor([2, 0, 1]))
        self.register_buffer("scale", torch.rand(8), persistent=False)

    def forward(self, tokens):
        x = self.table(tokens) * self.scale
        rows = torch.arange(x.shape[0], device=x.device)
        out = x[:, self.order, ::2].transpose(1, 2).contiguous().view(x.shape[0], -1)
        out[:, 0] = x[rows, tokens[:, 0] % 3, -1]
        out[~(out < 1)] = 1.0
        return out[..., None, [3, 1, 0]] + x.new_tensor([1.0, 2.0, 3.0])


class Branching(nn.Module):
    """Says in its result which side of a branch on the device it took."""

    def forward(self, x):
        return x + 1 if x.device.type == "cpu" else x + 2


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)), (torch.randn(3, 8),)


def conv_net():
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    net(torch.randn(4, 3, 8, 8) + 1)  # running statistics that are not the defaults
    return net.eval(), (torch.randn(2, 3, 8, 8),)


def lstm():
    return nn.LSTM(4, 6, batch_first=True), (torch.randn(2, 3, 4),)


def transformer():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), (torch.randn(2, 5, 16),)


def indexer():
    return Indexer(), (torch.randint(10, (4, 3)),)


ALL = (mlp, conv_net, lstm, transformer, indexer)
