"""A small job on PyTorch Geometric's datasets and loaders."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric import data, loader, nn, transforms

COUNT = 12


def graphs():
    """Have 3 to 9 nodes, with a label each, so that batches differ in their weight."""
    options = {"generator": torch.Generator().manual_seed(0)}
    return [
        data.Data(
            x=torch.rand(nodes, 4, **options),
            edge_index=torch.randint(nodes, (2, 2 * nodes), **options),
            y=torch.randint(2, (nodes,), **options),
        )
        for nodes in (3 + index * 5 % 7 for index in range(COUNT))
    ]


def heterogeneous():
    return [
        data.HeteroData(
            atom={"x": graph.x, "y": graph.y},
            ring={"x": graph.x[:2]},
            atom__to__atom={"edge_index": graph.edge_index},
        )
        for graph in graphs()
    ]


def one_graph():
    joined = data.Batch.from_data_list(graphs())
    return data.Data(x=joined.x, edge_index=joined.edge_index, y=joined.y)


class InMemory(data.InMemoryDataset):
    processed_file_names = ("graphs.pt",)

    def __init__(self, transform=None):
        super().__init__("in-memory", transform, log=False)
        self.load(self.processed_paths[0])

    def process(self):
        self.save(graphs(), self.processed_paths[0])


class InFiles(data.Dataset):
    processed_file_names = tuple(f"{index}.pt" for index in range(COUNT))

    def __init__(self):
        super().__init__("in-files", log=False)

    def process(self):
        for graph, path in zip(graphs(), self.processed_paths, strict=True):
            torch.save(graph.to_dict(), path)

    def len(self):
        return COUNT

    def get(self, index):
        return data.Data(**torch.load(Path(self.processed_dir, f"{index}.pt")))


def in_database():
    dataset = data.OnDiskDataset("in-database", log=False)
    if not len(dataset):
        dataset.extend(graphs())
    return dataset


class Crop:
    """Draws a graph's size, which a `DynamicBatchSampler` then sees."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, graph):
        return graph.subgraph(torch.arange(self.rng.integers(2, graph.num_nodes + 1)))


def dynamic(dataset, max_num=20, num_workers=0, **options):
    sampler = loader.DynamicBatchSampler(dataset, max_num, **options)
    return loader.DataLoader(dataset, batch_sampler=sampler, num_workers=num_workers)


LOADERS = {
    "list": lambda size=4: loader.DataLoader(graphs(), size, follow_batch=["x"]),
    "heterogeneous": lambda size=4: loader.DataLoader(heterogeneous(), size),
    "in memory": lambda: loader.DataLoader(InMemory(transforms.NormalizeFeatures())[:10], 4),
    "database": lambda: loader.DataLoader(in_database(), 4),
    "dense": lambda: loader.DenseDataLoader([*map(transforms.ToDense(9), graphs())], 4),
    "random nodes": lambda parts=3: loader.RandomNodeLoader(one_graph(), parts),
    "dynamic": lambda: dynamic(graphs()),
    "dynamic by edges, in files": lambda: dynamic(InFiles(), 40, mode="edge"),
    "dynamic and skipping": lambda: dynamic(graphs(), 8, skip_too_big=True, num_steps=4),
    "shuffled": lambda **options: dynamic(InMemory(Crop()), 12, shuffle=True, **options),
    "shuffled with num_steps": lambda **options: LOADERS["shuffled"](num_steps=3, **options),
}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.GCNConv(4, 2)

    def forward(self, batch):
        if isinstance(batch, data.HeteroData):
            return self.conv(batch["atom"].x, batch["atom", "to", "atom"].edge_index)
        if "adj" in batch:
            return self.conv.lin(batch.adj @ batch.x).flatten(0, 1) + self.conv.bias
        return self.conv(batch.x, batch.edge_index)


net = Net


def loss(model, batch):
    labels = batch["atom"].y if isinstance(batch, data.HeteroData) else batch.y
    return F.cross_entropy(model(batch), labels.flatten())
