import random

import pytest
import torch

import oracle
from compare import TOLERANCE, error
from splitreel_kernels.interface import DROPPED, Choices, FeedForwardWeights
from splitreel_kernels.reference import TORCH
from splitreel_kernels.triton import TRITON, experts
from splitreel_kernels.triton.sort import sort_choices

pytestmark = pytest.mark.gpu


def make_case(seed, device, dtype, tokens, count, k, inputs, width, outputs):
    """Experts scattered over a pool whose other slots hold NaN, with one expert that no token chooses."""
    torch.manual_seed(seed)
    swiglu, biased = seed % 2, seed % 4 < 2
    slots = torch.randperm(count + 3)[:count]

    def pooled(*shape):
        pool = torch.full((count + 3, *shape), torch.nan)
        pool[slots] = torch.randn(count, *shape) * shape[-1] ** -0.5
        return pool.to(device, dtype)

    pool = FeedForwardWeights(
        pooled(width, inputs),
        pooled(width) if biased else None,
        pooled(outputs, width),
        pooled(outputs) if biased else None,
        pooled(width, inputs) if swiglu else None,
    )
    chosen = torch.rand(tokens, count).argsort(1)[:, :k]
    chosen = chosen.masked_fill((chosen == 1) | (torch.rand(tokens, k) < 0.15), DROPPED)
    choices = Choices(chosen.to(device), torch.rand(tokens, k).to(device))
    x, out = (torch.randn(tokens, size + 5).to(device, dtype) for size in (inputs, outputs))
    return out, x[:, 3:-2], choices, pool, slots.to(device, torch.int32)


def check_against_the_oracle(kernels, out, x, choices, pool, slots):
    expected = out.double().cpu().numpy().copy()
    weights = [None if tensor is None else tensor.double().cpu().numpy() for tensor in pool[:5]]
    for token, u in enumerate(x.double().cpu().numpy()):
        for expert, weight in zip(choices.experts[token].tolist(), choices.weights[token].tolist(), strict=True):
            if expert != DROPPED:
                own = (None if tensor is None else tensor[int(slots[expert])] for tensor in weights)
                expected[token, 1:-4] += weight * oracle.expert(u, *own)
    with torch.inference_mode():
        kernels.add_experts(out[:, 1:-4], x, choices, pool, slots)
    assert error(out, expected) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("seed", range(8))
def test_experts_match_the_oracle_through_the_slot_table(kernels, device, dtype, seed):
    draw = random.Random(seed)
    count = draw.choice([1, 3, 9])
    sizes = [draw.choice([1, 7, 64, 75]) for _ in range(3)]
    case = make_case(seed, device, dtype, draw.choice([1, 2, 40]), count, draw.randint(1, min(count, 3)), *sizes)
    check_against_the_oracle(kernels, *case)


@pytest.mark.parametrize("seed", range(2))
def test_experts_that_span_several_tiles_and_chunks(kernels, device, dtype, seed, monkeypatch):
    monkeypatch.setattr(experts, "GPU_CHUNK", 250_000)
    check_against_the_oracle(kernels, *make_case(seed, device, dtype, 701, 3, 2, 130, 270, 260))


@pytest.mark.parametrize(("size", "count"), [(1, 1), (2048, 3), (5000, 7)])
def test_the_sort_is_stable_and_leaves_out_dropped_choices(device, size, count):
    chosen = torch.randint(DROPPED, count, (size,), device=device)
    order, bounds = sort_choices(chosen, count)
    for expert in range(count):
        assert order[bounds[expert] : bounds[expert + 1]].tolist() == (chosen == expert).nonzero()[:, 0].tolist()


def test_no_value_reaches_the_host(monkeypatch):
    """A meta tensor has no values, so any attempt to read one fails. The launches themselves are left out."""
    launches = []
    monkeypatch.setattr(type(experts._project), "run", lambda kernel, *args, **named: launches.append(kernel))
    out, *case = make_case(0, "meta", torch.float32, 40, 3, 2, 8, 8, 8)
    TRITON.add_experts(out[:, 1:-4], *case)
    assert len(launches) == 5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs 8 GiB on a GPU")
def test_offsets_past_two_to_the_31():
    tokens, width = 2**31 // 5120 + 1000, 5120
    x = torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16)
    pool = FeedForwardWeights(x.new_empty(2, 64, width).normal_(), None, x.new_empty(2, width, 64).normal_(), None)
    choices = Choices(torch.randint(2, (tokens, 1), device="cuda"), torch.rand(tokens, 1, device="cuda"))
    slots, out, expected = torch.arange(2, device="cuda").int(), torch.zeros_like(x), torch.zeros_like(x[-500:])
    TRITON.add_experts(out, x, choices, pool, slots)
    TORCH.add_experts(expected, x[-500:], Choices(choices.experts[-500:], choices.weights[-500:]), pool, slots)
    assert error(out[-500:], expected) < TOLERANCE[torch.bfloat16]
    normed, last = (TRITON.rms_norm_rope(rows[None], x[0], 1e-6, None)[0, -500:] for rows in (x, x[-500:]))
    assert torch.equal(normed, last)
