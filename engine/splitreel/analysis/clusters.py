"""Clusters an FFN's neurons, or a video's tokens, by K-means."""

import torch
from torch import Tensor

ROUNDS = 20


def centre_distances(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Gives the distances [N, count] from points [N, D] to their K-means centres, which start as in k-means++."""
    centres = points.new_empty(count, points.shape[1])
    nearest = points.new_ones(len(points))
    for index in range(count):
        centres[index] = points[torch.multinomial(nearest + 1e-30, 1, generator=generator)]
        squares = torch.cdist(points, centres[index, None])[:, 0].square()
        nearest = torch.minimum(nearest, squares) if index else squares
    for _ in range(ROUNDS):
        members = torch.nn.functional.one_hot(torch.cdist(points, centres).argmin(1), count).to(points.dtype)
        sizes = members.sum(0)[:, None]
        centres = torch.where(sizes > 0, members.T @ points / sizes, centres)
    return torch.cdist(points, centres)
