import math
import random

import pytest
import torch

import oracle
from compare import TOLERANCE, error
from splitreel.layers.moe import routing
from splitreel.layers.moe.config import MoEConfig
from splitreel.layers.moe.layer import MoELayer
from splitreel.layers.routing_stats import RoutingStats
from splitreel.layers.runtime import Runtime
from splitreel_kernels.interface import DROPPED, Choices
from synthetic import group, recipe, sparse_tensors


def draw_moe(draw, channels):
    def span():
        start = draw.randrange(channels - 1)
        return draw.choice([[0, channels], [start, draw.randint(start + 2, channels)]])

    counts = [draw.choice([1, 2, 5, 11]) for _ in range(draw.randint(1, 3))]
    return {
        "format": 1,
        "layers": [0],
        "score": draw.choice(["sigmoid", "softmax"]),
        "cosine_scale": draw.choice([None, 4.0]),
        "normalize": draw.random() < 0.5,
        "route_scale": draw.choice([1.0, 2.5]),
        "shared_width": draw.choice([0, 13]),
        "capacity_factor": draw.choice([None, 0.1, 0.6, 1.05, 1e300]),
        "batch_priority": draw.random() < 0.5,
        "groups": [
            group(f"g{i}", count, draw.randint(1, min(count, 4)), draw.choice([1, 19, 70]), span(), span())
            for i, count in enumerate(counts)
        ],
    }


def build(moe, channels, device="cpu", dtype=torch.float32):
    tensors = sparse_tensors(moe, channels)
    tensors = {key: tensor if "router" in key else tensor.to(dtype) for key, tensor in tensors.items()}
    layer = MoELayer(MoEConfig(**moe), channels, "transformer/0")
    layer.load_state_dict(tensors, assign=True)
    return layer.to(device), tensors


def check_layer(seed, kernels, device, dtype):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    channels, tokens, budget = draw.choice([6, 37, 80]), draw.choice([1, 3, 29]), draw.choice([1, 1, 0.7, 0.01])
    moe = draw_moe(draw, channels)
    layer, tensors = build(moe, channels, device, dtype)
    x = torch.randn(draw.randint(1, 2), tokens, channels).to(device, dtype)
    with torch.inference_mode():
        result = layer(x, Runtime(kernels, expert_budget=budget))
    for branch, output in zip(x, result, strict=True):
        assert error(output, oracle.layer(branch, tensors, moe, budget)) < TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
def test_the_layer_matches_the_oracle_with_both_kernels(kernels, device, dtype, seed):
    check_layer(seed, kernels, device, dtype)


@pytest.mark.parametrize("seed", range(10, 200))
def test_every_option_matches_the_oracle(seed):
    check_layer(seed, Runtime().kernels, "cpu", torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_ties_are_broken_as_the_format_says(kernels, device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    moe, budget = draw_moe(draw, 8), draw.choice([1, 0.9, 0.35])
    del moe["groups"][1:]
    count, k, tokens = moe["groups"][0]["experts"], moe["groups"][0]["top_k"], draw.choice([1, 10, 200])
    scores, bias = torch.randint(4, (1, tokens, count)) / 4, torch.randint(-3, 2, (count,)) / 4
    (choices,) = routing.choose(
        [scores.to(device)], [bias.to(device)], MoEConfig(**moe), Runtime(kernels, expert_budget=budget)
    )

    chosen = oracle.choices(scores[0].tolist(), bias.tolist(), k)
    kept = set(oracle.kept(scores[0].tolist(), chosen, moe, budget))
    assert choices.experts[0].tolist() == [
        [e if (t, e) in kept else DROPPED for e in row] for t, row in enumerate(chosen)
    ]
    assert choices.weights.isfinite().all()


@pytest.mark.parametrize(("priority", "expected"), [(False, [{0, 2}, {0}, {2}]), (True, [{0}, {0, 2}, {2}])])
def test_the_worked_example_of_capacity(priority, expected):
    moe = recipe("top-k", 4, 4, [0]) | {"capacity_factor": 1.0, "batch_priority": priority}
    moe["groups"][0]["experts"] = 3
    scores = torch.tensor([[[0.4, 0, 0.2], [0.5, 0.1, 0.4], [0.3, 0.2, 0.6]]])
    (choices,) = routing.choose([scores], [torch.zeros(3)], MoEConfig(**moe), Runtime(expert_budget=1))
    assert [set(row) - {DROPPED} for row in choices.experts[0].tolist()] == expected


def test_routing_reads_no_value_on_the_host():
    config, scores = MoEConfig(**recipe("top-k", 4, 4, [0])), torch.empty(2, 9, 8, device="meta")
    (choices,) = routing.choose([scores], [scores[0, 0]], config, Runtime(expert_budget=0.5))
    assert choices.experts.shape == (2, 9, 2)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_whole_layer_never_waits_for_the_gpu():
    from splitreel_kernels.triton import TRITON

    layer, _ = build(recipe("top-k", 64, 64, [0]), 64, "cuda", torch.bfloat16)
    x, run = (
        torch.randn(2, 999, 64).to("cuda", torch.bfloat16),
        Runtime(TRITON, expert_budget=0.5, routing_stats=RoutingStats()),
    )
    with torch.inference_mode():
        first = layer(x, run)
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = layer(x, run)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)


@pytest.mark.gpu
def test_routing_stats_count_choices_and_entropy(device):
    stats, scores = RoutingStats(), torch.tensor([[[0.2, 0.2, 0.2], [0.0, 0.9, 0.0], [0.5, 0.0, 0.5]]], device=device)
    for _ in range(2):
        stats.add("transformer/3/spatial", scores, Choices(torch.tensor([[0], [DROPPED], [2]], device=device), scores))
    entropy = pytest.approx((1 + 0 + math.log(2, 3)) / 3)
    assert stats.read() == [
        {"transformer": "transformer", "layer": 3, "group": "spatial", "tokens": [2, 0, 2], "dropped": 2}
        | {"entropy": entropy}
    ]


@pytest.mark.parametrize("name", ["channel-split", "role-split", "top-k"])
def test_the_reference_kernels_gradients_match_finite_differences(name):
    layer, _ = build(recipe(name, 8, 6, [0]), 8)
    for each in layer.groups.values():  # so that a small step changes no choice
        each.router.bias.data = 2.0 * torch.arange(len(each.slots))
    x, probe = torch.randn(2, 1, 5, 8)
    (layer(x, Runtime()) * probe).sum().backward()
    for key, parameter in layer.named_parameters():
        if not key.endswith("router.bias"):  # which only selects
            with torch.no_grad():
                step = 1e-3 * parameter.grad / parameter.grad.norm()
                ends = [(parameter.add_(move), (layer(x, Runtime()) * probe).sum())[1] for move in (step, -2 * step)]
                parameter.add_(step)
            assert (ends[0] - ends[1]).item() / 2e-3 == pytest.approx(parameter.grad.norm().item(), rel=0.02), key
