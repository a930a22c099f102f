"""One sparse layer, from its input to its output, beside a loop over the experts and `grouped_mm`."""

from unittest import mock

import torch
import torch.nn.functional as F

from splitreel.device.target import Target
from splitreel.layers.moe import routing
from splitreel.layers.moe.config import MoEConfig
from splitreel.layers.moe.layer import Experts, MoELayer
from splitreel.layers.runtime import Runtime
from splitreel.models.lingbot.config import LingBotConfig
from splitreel.options import EngineOptions
from splitreel_kernels.interface import FeedForwardWeights
from synthetic import LINGBOT_30B, recipe
from timing import race, row, timed


def lingbot(channels=2048, width=768):
    sizes = {"hidden_size": channels, "moe_intermediate_size": width, "num_attention_heads": 1}
    return LingBotConfig(**LINGBOT_30B | sizes, axes_dims=(channels - 4, 2, 2)).moe


def plain_ffn(x, weights, matmul=F.linear):
    hidden = matmul(x, weights.up, weights.up_bias)
    gated = weights.gate is not None
    hidden = F.silu(matmul(x, weights.gate, None)) * hidden if gated else F.gelu(hidden, approximate="tanh")
    return matmul(hidden, weights.down, weights.down_bias)


def within_bands(scores, bands, kept):
    if kept == bands:
        return scores
    banded = scores.view(len(scores), bands, -1)
    worst = banded.topk(2).values.sum(-1).topk(bands - kept, largest=False).indices
    return banded.scatter(1, worst[..., None].expand(-1, -1, banded.shape[2]), -torch.inf).flatten(1)


def by_loop(out, u, experts, weights, pool):
    for expert in range(len(pool.up)):
        rows, ranks = torch.where(experts == expert)
        own = FeedForwardWeights(*(None if tensor is None else tensor[expert] for tensor in pool))
        out.index_add_(0, rows, plain_ffn(u[rows], own) * weights[rows, ranks, None])


def by_grouped_mm(out, u, experts, weights, pool):
    sorted_experts, order = experts.flatten().sort()
    ends = torch.searchsorted(sorted_experts, torch.arange(len(pool.up), device=u.device), right=True).int()

    def matmul(x, weight, bias):
        product = F.grouped_mm(x, weight.mT, offs=ends)
        return product if bias is None else product.add_(bias[sorted_experts])

    rows = order // experts.shape[1]
    out.index_add_(0, rows, plain_ffn(u[rows], pool, matmul).mul_(weights.flatten()[order, None]))


def compare(name, config, channels, tokens, *, skewed, device="cpu", repeats=5):
    """Also beside a dense FFN that does the same work a token."""
    target = Target.choose(EngineOptions(devices=device))
    hidden = config.shared_width + sum(g.top_k * g.width * g.inputs // channels for g in config.groups)
    torch.manual_seed(0)
    with torch.device(device):
        layer, x = MoELayer(config, channels, "transformer/0"), torch.randn(1, tokens, channels, dtype=target.dtype)
        dense = Experts(channels, hidden, channels, gated=config.GATED)
        for key, parameter in (*layer.named_parameters(), *dense.named_parameters()):
            values = torch.randn(parameter.shape).mul_(parameter.shape[-1] ** -0.5)
            parameter.data = values if "router" in key else values.to(target.dtype)
    groups, run = list(layer.groups.values()), Runtime(target.kernels)
    for each in groups:
        each.router.bias.data.copy_(torch.linspace(0.3 if skewed else 0, 0, len(each.slots)))
    *pools, shared = [each.weights() for each in [*groups, layer.shared]]

    def scores():
        return [routing.score(routing.router_logits(x[..., g.reads], g.router.weight, config), config) for g in groups]

    def baseline(add_experts):
        out, all_scores = plain_ffn(x[0], shared), [each[0] for each in scores()]
        limited = (
            within_bands(s + each.router.bias, *config.bands) for s, each in zip(all_scores, groups, strict=True)
        )
        chosen = [s.topk(c.top_k).indices for s, c in zip(limited, config.groups, strict=True)]
        weights = [s.gather(1, experts) for s, experts in zip(all_scores, chosen, strict=True)]
        total = torch.cat(weights, 1).sum(1, keepdim=True) if config.normalize else 1
        for each, pool, experts, weight in zip(groups, pools, chosen, weights, strict=True):
            add_experts(
                out[:, each.writes],
                x[0, :, each.reads],
                experts,
                (weight / total * config.route_scale).to(x.dtype),
                pool,
            )
        return out

    contenders = {
        "ours": lambda: layer(x, run)[0],
        "loop": lambda: baseline(by_loop),
        "grouped_mm": lambda: baseline(by_grouped_mm),
    }
    with torch.inference_mode():
        expected, *others = (each().float() for each in contenders.values())
        if any((other - expected).norm() > 0.03 * expected.norm() for other in others):
            raise AssertionError(f"the contenders disagree on {name}")
        contenders["dense"] = lambda: dense(x, run)
        times = race({name: timed(each) for name, each in contenders.items()}, repeats)
    seconds = {contender: stages["total"] for contender, stages in times.items()}
    active = [(c.top_k, pool) for c, pool in zip(config.groups, pools, strict=True)] + [(1, shared)]
    products = sum(k * m.shape[-2:].numel() for k, w in active for m in (w.up, w.down, w.gate) if m is not None)
    work = f"MoE layer, {name}, {tokens} tokens, {'skewed' if skewed else 'even'} routing"
    our_seconds, over_dense = seconds.pop("ours"), times["ours"]["total"] / seconds.pop("dense")
    return row(work, our_seconds, seconds, tflops=2 * tokens * products / our_seconds / 1e12, over_dense=over_dense)


def rows(device, tokens, repeats, wan_channels, lingbot_channels=2048, lingbot_width=768):
    widths = {"role-split": wan_channels * 3 // 10 // 32 * 32, "channel-split": wan_channels * 5 // 2}
    cases = [("LingBot's shape", lingbot(lingbot_channels, lingbot_width), lingbot_channels)]
    cases += [(name, MoEConfig(**recipe(name, wan_channels, widths[name], [0])), wan_channels) for name in widths]
    for name, config, channels in cases:
        for skewed in (False, True):
            yield compare(name, config, channels, tokens, skewed=skewed, device=device, repeats=repeats)


def cpu_rows():
    return rows("cpu", 4096, repeats=5, wan_channels=1536)


def gpu_rows(scale):
    if scale.toy:
        return rows("cpu", 64, repeats=1, wan_channels=128, lingbot_channels=32, lingbot_width=16)
    return rows("cuda", 32768, repeats=9, wan_channels=5120)


def tile_rows(scale):
    """Whether another tile would be faster on this GPU than the one that the kernels pick."""
    from splitreel_kernels.triton import tiles

    tokens, channels, width = (64, 32, 16) if scale.toy else (32768, 2048, 768)
    config, shipped = lingbot(channels, width), tiles.HOPPER_TILE
    for tile in (shipped, shipped._replace(stages=3), shipped._replace(columns=128), tiles.Tile(256, 128, 64, 8, 4)):
        with mock.patch.object(tiles, "HOPPER_TILE", tile):
            name = f"LingBot's shape, {tile}"
            yield compare(name, config, channels, tokens, skewed=False, device=scale.device, repeats=scale.repeats)
