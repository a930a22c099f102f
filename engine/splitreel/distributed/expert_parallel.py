"""Expert parallelism sends the channels that a group reads to its ranks, and brings back those that it writes.

When an expert group spans several ranks, each of them receives all tokens. That is more than the tokens that chose
its experts, but the sizes are known beforehand, so no step waits for the host.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from splitreel.distributed.process_group import ProcessGroup
from splitreel.layers.moe.config import Channels
from splitreel.layers.moe.layer import ExpertGroup, MoELayer
from splitreel.layers.runtime import Runtime
from splitreel.planning.parallel import partition_experts
from splitreel_kernels.interface import Choices


def _distinct(spans: Iterable[Channels]) -> list[Channels]:
    return list(dict.fromkeys(spans))


def run_expert_parallel(
    ranks: ProcessGroup, layer: MoELayer, x: Tensor, choices: list[Choices], run: Runtime
) -> Tensor:
    """Returns the layer's output for this rank's tokens, which are [N, D]."""
    chosen: dict[ExpertGroup, Choices] = {group: c for (_, group), c in zip(layer.keyed(), choices, strict=True)}
    groups = [[g for g in chosen if held[g.config.name]] for held in partition_experts(layer.config, ranks.size)]
    reads = [_distinct(group.config.reads for group in some) for some in groups]
    writes = [_distinct(group.config.writes for group in some) for some in groups]

    outgoing = [
        [x[:, start:end] for start, end in spans]
        + [t for g in some for t in (chosen[g].experts.short(), chosen[g].weights)]
        for spans, some in zip(reads, groups, strict=True)
    ]
    arriving = ranks.all_to_all(outgoing, [outgoing[ranks.rank]] * ranks.size)
    out = layer.run_shared(x, run)  # this overlaps with the exchange
    received = iter([torch.cat(parts) for parts in zip(*arriving(), strict=True)])
    del arriving

    inputs = {span: next(received) for span in reads[ranks.rank]}
    results = {(start, end): x.new_zeros(ranks.size * len(x), end - start) for start, end in writes[ranks.rank]}
    for group in groups[ranks.rank]:
        wanted = Choices(next(received).long(), next(received))
        group.add(results[group.config.writes], inputs[group.config.reads], wanted, run.kernels)
    del inputs, received

    back = [[total.chunk(ranks.size)[rank] for total in results.values()] for rank in range(ranks.size)]
    places = [[out[:, start:end] for start, end in spans] for spans in writes]
    for parcel, parts in zip(places, ranks.all_to_all(back, places)(), strict=True):
        for place, part in zip(parcel, parts, strict=True):
            place.add_(part)
    return out
