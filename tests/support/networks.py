"""A torch model and a dataset, for other processes to import."""

import functools

import torch

import hal
from support.readers import copied_bytes_at, file_at


class Network(torch.nn.Module):
    """It has tied weights, a frozen one, and buffers of both kinds."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(1000, 64)
        self.norm = torch.nn.BatchNorm1d(64).requires_grad_(False)
        self.head = torch.nn.Linear(64, 1000, bias=False)
        self.head.weight = self.embed.weight
        self.norm.register_buffer("shift", torch.rand(64), persistent=False)
        self.eval()

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)) + self.norm.shift)


def hollow_network():
    with torch.device("meta"):
        return Network()


def whole_state(module):
    return module.state_dict() | dict(module.named_buffers())


class Served:
    def __init__(self, bundle):
        self.network = hollow_network()
        hal.load_state_dict(self.network, bundle.attach(framework="torch"))

    def forward(self, tokens):
        return self.network(tokens)

    def places(self):
        addresses = [tensor.data_ptr() for tensor in whole_state(self.network).values()]
        return list({(file_at(address), copied_bytes_at(address)) for address in addresses})

    def is_tied(self):
        return self.network.head.weight is self.network.embed.weight


class Rows(torch.utils.data.Dataset):
    def __init__(self, bundle, count):
        self.bundle, self.count = bundle, count

    @functools.cached_property
    def rows(self):
        return self.bundle.attach(framework="torch")["rows"]

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        row = self.rows[index]
        return row, file_at(row.data_ptr()), torch.utils.data.get_worker_info().id
