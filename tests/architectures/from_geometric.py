"""PyTorch Geometric's networks, on its own batches and through its own loader."""

from functools import partial

import torch
import torch.nn.functional as F

from architectures.architecture import CLASSES, Architecture


def loader(graphs, **options):
    from torch_geometric.loader import DataLoader

    return DataLoader(graphs, **options)


def edges_among(nodes):
    return torch.randint(nodes, (2, 3 * nodes))


def graph(index):
    from torch_geometric.data import Data

    nodes = 3 + index * 3 % 7
    return Data(torch.randn(nodes, 6), edges_among(nodes), y=torch.tensor([index % CLASSES]))


def network(kind, features=6, **settings):
    from torch_geometric.nn import models

    return getattr(models, kind)(features, 8, 2, CLASSES, dropout=0.1, **settings)


def graph_loss(model, batch):
    from torch_geometric.nn import global_mean_pool

    logits = global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
    return F.cross_entropy(logits, batch.y)


class CitationNetwork(torch.nn.Module):
    """Classifies the nodes of one graph, whose normalised edges each layer caches."""

    def __init__(self):
        super().__init__()
        self.network = network("GCN", cached=True)
        self.register_buffer("features", torch.randn(19, 6))
        self.register_buffer("edges", edges_among(19))

    def forward(self, nodes):
        return self.network(self.features, self.edges)[nodes]


def users_and_items(index):
    from torch_geometric.data import HeteroData

    graph, nodes = HeteroData(), 3 + index % 4
    graph["user"].x, graph["item"].x = torch.randn(nodes, 6), torch.randn(nodes, 4)
    graph["user"].y = torch.randint(CLASSES, (nodes,))
    graph["user", "buys", "item"].edge_index = edges_among(nodes)
    graph["item", "sold_to", "user"].edge_index = edges_among(nodes)
    return graph


def heterogeneous():
    from torch_geometric.nn import to_hetero

    relations = [("user", "buys", "item"), ("item", "sold_to", "user")]
    return to_hetero(network("GraphSAGE", features=-1), (["user", "item"], relations))


def users(batch):
    return batch["user"].num_nodes


def user_loss(model, batch):
    logits = model(batch.x_dict, batch.edge_index_dict)["user"]
    return {"loss": F.cross_entropy(logits, batch["user"].y), "weight": users(batch)}


classifier = partial(Architecture, sample=graph, loss=graph_loss, loader=loader)

ARCHITECTURES = {
    "gcn_cached": Architecture(CitationNetwork, lambda index: (index, index % CLASSES)),
    "gat": classifier(partial(network, "GAT", heads=2, v2=True)),
    "gin": classifier(partial(network, "GIN", norm="batch_norm", jk="cat")),
    "sage_heterogeneous": Architecture(heterogeneous, users_and_items, user_loss, loader, users),
}
