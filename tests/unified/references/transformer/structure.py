"""What a transformer knows of a small graph, on dense matrices whose entry [i, j] is for the way from j to i."""

import math

import torch
from scipy.sparse.csgraph import connected_components, shortest_path
from torch.nn.functional import gelu, one_hot, pad

from tests.unified.references.common import by_rows, eye, normalized


def path_lengths(s):
    """Infinite where there is no path."""
    return torch.from_numpy(shortest_path(s.matrix().numpy(), unweighted=True))


def features_by_pair(s, features):
    return features.new_zeros(len(s), len(s), features.shape[1]).index_put((s.dst, s.src), features, accumulate=True)


def degree_encodings(s):
    degrees = [s.matrix().sum(axis).long().clamp(max=31) for axis in (1, 0)]
    return torch.cat([one_hot(degree, 32) for degree in degrees], 1).to(s.x)


def walks(s, steps):
    return torch.stack([by_rows(s.matrix()).matrix_power(k) for k in steps], 2)


def return_probabilities(s):
    return walks(s, range(1, 17)).diagonal().T


def laplacian(s):
    return eye(s) - normalized(s.matrix() + s.matrix().T)


def eigenpairs(s):
    values, vectors = torch.linalg.eigh(laplacian(s))
    return values, vectors * (vectors**3).sum(0).sign()


def resistances(s):
    """NaN where there is no path."""
    conductances = (s.matrix() + s.matrix().T) / 2
    inverse = torch.linalg.pinv(conductances.sum(1).diag() - conductances, hermitian=True, atol=1e-9)
    component = torch.from_numpy(connected_components(conductances.numpy())[1])
    distances = inverse.diag()[:, None] + inverse.diag() - 2 * inverse
    return distances.masked_fill(component[:, None] != component, math.nan)


def distances(s):
    return (s.pos[:, None] - s.pos).norm(dim=2)


def with_token(x):
    """Appends the graph token's row, and the column that marks it."""
    return torch.block_diag(x, x.new_ones(1, 1))


def pad_pairs(values):
    """Gives [nodes, nodes, channels] a row and a column of zeros for the graph token."""
    return pad(values, (0, 0, 0, 1, 0, 1))


def read_out_with_token(x, count):
    return torch.cat([x[:count], x[-1:].expand(count, -1) / count], 1)


def spatial_encoding(p, s):
    """Graphormer's, with the token's own entry last in the table."""
    return p["table"][pad(path_lengths(s).clamp(max=17).long(), (0, 1, 0, 1), value=18)]


def edge_encoding(p, s):
    """Graphormer's, as a mean over the shortest paths: it counts the walks that have an edge at each position."""
    a, features, lengths = s.matrix().to(s.x), features_by_pair(s, s.feat), path_lengths(s)
    powers, total = [a.matrix_power(k) for k in range(6)], 0
    for length in range(1, 6):
        by_position = [
            powers[length - 1 - n] @ (features @ p["vectors"][n].T).permute(2, 0, 1) @ powers[n] for n in range(length)
        ]
        total = total + sum(by_position) / length / powers[length].clamp(min=1) * (lengths == length)
    return pad_pairs(total.permute(1, 2, 0))


def gaussians(p, distances, x):
    """Of each pair of nodes that has a distance, with zeros for the token."""
    of_source, of_destination = p.linear("of_ends", x[:-1]).chunk(2, 1)
    stretch, shift = (of_source + of_destination[:, None]).chunk(2, 2)
    normal = torch.distributions.Normal(p["centres"], p["log_deviations"].exp())
    densities = normal.log_prob((1 + stretch) * distances.nan_to_num()[..., None] + shift).exp()
    return pad_pairs(densities * ~distances.isnan()[..., None])


def distance_encoding(p, distances, x):
    return p.mlp("map", gaussians(p.under("kernels"), distances, x), gelu)
