"""K-means, for an FFN's neurons and for a video's regions."""

import torch
from torch import Tensor

ROUNDS = 20


def centre_distances(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """[N, D] → [N, count]: from each point to each centre. The centres start far apart, as in k-means++."""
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
