"""Runs routed experts in four steps: sort, up projection, down projection and combine. None waits for the host."""

import triton
import triton.language as tl
from torch import Tensor

from splitreel_kernels.interface import Choices, FeedForwardWeights
from splitreel_kernels.limits import GPU_CHUNK
from splitreel_kernels.triton.norms import quantize_rows
from splitreel_kernels.triton.sort import sort_choices
from splitreel_kernels.triton.tiles import pick_tile

COMBINE_ELEMENTS = 2048


@triton.jit
def _load_depth(pointers: tl.tensor, depth: tl.tensor, left: int, RAGGED: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, depth < left, 0.0) if RAGGED else tl.load(pointers)


@triton.jit
def _project(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, gate: tl.tensor,
    x_scale: tl.tensor, weight_scale: tl.tensor, gate_scale: tl.tensor,
    slots: tl.tensor, order: tl.tensor, bounds: tl.tensor,
    UP: tl.constexpr, E: tl.constexpr, E_BLOCK: tl.constexpr, K: tl.constexpr,
    X_STRIDE: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one tile of one expert's matmul.

    The up projection gathers tokens, applies the activation, and writes rows that are sorted by expert. The down
    projection reads those rows, and writes one row for each choice, in the tokens' order.
    """
    column_tiles: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    row_tile = tl.program_id(0) // column_tiles

    # Each expert's rows start a new tile. The grid is sized for the worst case, so late programs find no expert.
    every = tl.arange(0, E_BLOCK)
    sizes = tl.load(bounds + every + 1, every < E, 0) - tl.load(bounds + every, every < E, 0)
    tiles = (sizes + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= E:
        return
    end = tl.load(bounds + expert + 1)
    row = tl.load(bounds + expert) + (row_tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)

    # Rows and columns past the edge repeat the last one, so the loop needs no masks for them.
    read_row = tl.minimum(row, end - 1).to(tl.int64)
    choice = tl.load(order + read_row).to(tl.int64)
    neuron = tl.load(slots + expert).to(tl.int64) * OUTPUTS + tl.minimum(column, OUTPUTS - 1)
    depth = tl.arange(0, DEPTH)
    source = choice // K if UP else read_row
    inputs = x + source[:, None] * X_STRIDE + depth[None, :]
    in_pool = neuron[None, :] * INPUTS + depth[:, None]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    gate_total = tl.zeros((ROWS, COLUMNS), tl.float32)
    ragged: tl.constexpr = INPUTS % DEPTH != 0
    for start in range(0, INPUTS, DEPTH):
        rows = _load_depth(inputs + start, depth[None, :], INPUTS - start, ragged)
        weights = _load_depth(weight + start + in_pool, depth[:, None], INPUTS - start, ragged)
        total = tl.dot(rows, weights, total, input_precision="ieee")  # Otherwise float32 is rounded to TF32.
        if gate is not None:
            weights = _load_depth(gate + start + in_pool, depth[:, None], INPUTS - start, ragged)
            gate_total = tl.dot(rows, weights, gate_total, input_precision="ieee")

    if x_scale is not None:  # FP8
        row_scale = tl.load(x_scale + source)[:, None]
        total *= row_scale * tl.load(weight_scale + neuron)[None, :]
        if gate is not None:
            gate_total *= row_scale * tl.load(gate_scale + neuron)[None, :]
    if bias is not None:
        total += tl.load(bias + neuron).to(tl.float32)[None, :]
    if gate is not None:
        total *= gate_total * tl.sigmoid(gate_total)
    elif UP:  # tanh-GELU, through 1 + tanh(z) = 2 · sigmoid(2z)
        total *= tl.sigmoid(1.5957691216057308 * total * (1 + 0.044715 * total * total))
    outputs = out + (read_row if UP else choice)[:, None] * OUTPUTS + column[None, :]
    tl.store(outputs, total, (row < end)[:, None] & (column < OUTPUTS)[None, :])


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["experts", "weights"])
def _combine(
    out: tl.tensor, results: tl.tensor, experts: tl.tensor, weights: tl.tensor, tokens: int,
    K: tl.constexpr, OUT_STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each token gathers its own results in a fixed order. Atomic adds would round differently on every run."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < OUTPUTS)
    total = tl.load(out + token * OUT_STRIDE + column, inside).to(tl.float32)
    for k in tl.static_range(K):
        choice = token * K + k
        kept = tl.load(experts + choice, token < tokens, -1) >= 0
        result = tl.load(results + choice * OUTPUTS + column, inside & kept, 0.0).to(tl.float32)
        total += result * tl.load(weights + choice, kept, 0.0)
    tl.store(out + token * OUT_STRIDE + column, total, inside)


def _add_chunk(out: Tensor, x: Tensor, choices: Choices, pool: FeedForwardWeights, slots: Tensor) -> None:
    tokens, k = choices.experts.shape
    order, bounds = sort_choices(choices.experts, len(slots))

    def project(
        rows: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, *scales: Tensor | None, up: bool
    ) -> Tensor:
        (_, outputs, inputs), tile = weight.shape, pick_tile(weight, gate is not None)
        rows, row_scales = (rows, None) if scales[0] is None else quantize_rows(rows)
        row_tiles, result = (tokens * k + len(slots) * (tile.rows - 1)) // tile.rows, x.new_empty(tokens * k, outputs)
        _project[(row_tiles * triton.cdiv(outputs, tile.columns),)](
            result, rows, weight, bias, gate, row_scales, *scales, slots, order, bounds,
            UP=up, E=len(slots), E_BLOCK=triton.next_power_of_2(len(slots)), K=k,
            X_STRIDE=rows.stride(0), INPUTS=inputs, OUTPUTS=outputs,
            ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return result

    hidden = project(x, pool.up, pool.up_bias, pool.gate, pool.up_scale, pool.gate_scale, up=True)
    results = project(hidden, pool.down, pool.down_bias, None, pool.down_scale, None, up=False)
    outputs = out.shape[1]
    columns = min(512, triton.next_power_of_2(outputs))
    rows = COMBINE_ELEMENTS // columns
    _combine[triton.cdiv(tokens, rows), triton.cdiv(outputs, columns)](
        out, results, *choices, tokens, K=k, OUT_STRIDE=out.stride(0), OUTPUTS=outputs, ROWS=rows, COLUMNS=columns
    )


def add_experts(out: Tensor, x: Tensor, choices: Choices, pool: FeedForwardWeights, slots: Tensor) -> None:
    pool = pool.apply(Tensor.contiguous)  # On a GPU it already is, so nothing is copied.
    chunks = triton.cdiv(choices.experts.numel() * max(pool.down.shape[1:]), GPU_CHUNK)
    parts = (tensor.chunk(chunks) for tensor in (out, x, choices.experts.contiguous(), choices.weights.contiguous()))
    for out_part, x_part, experts, weights in zip(*parts, strict=True):
        _add_chunk(out_part, x_part, Choices(experts, weights), pool, slots)
