"""Holds the row-wise kernels, which read and write each token once. A program takes ROWS whole rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitreel_kernels.interface import FP8, FP8_MAX, SMALLEST_SCALE

PROGRAM_ELEMENTS = 4096


@triton.jit
def _rows(count: int, D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    return row, column, (row < count) & (column < D)


@triton.jit(do_not_specialize=["count", "rows_per_vector"])
def _norm_modulate(
    out: tl.tensor, x: tl.tensor, scale: tl.tensor, shift: tl.tensor, eps: float, count: int, rows_per_vector: int,
    CENTRE: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = _rows(count, D, ROWS, BLOCK)
    value = tl.load(x + row * D + column, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, value - tl.sum(value, 1)[:, None] / D, 0.0) if CENTRE else value
    normed = centred * tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / D + eps)
    vector = row // rows_per_vector * D + column
    tl.store(out + row * D + column, normed * tl.load(scale + vector, inside) + tl.load(shift + vector, inside), inside)


@triton.jit(do_not_specialize=["count", "rows_per_vector"])
def _gate_residual(
    out: tl.tensor, x: tl.tensor, update: tl.tensor, gate: tl.tensor, eps: float | None,
    count: int, rows_per_vector: int, D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = _rows(count, D, ROWS, BLOCK)
    at = row * D + column
    change = tl.load(update + at, inside, 0.0).to(tl.float32)
    if eps is not None:
        change *= tl.rsqrt(tl.sum(change * change, 1)[:, None] / D + eps)
    gated = change * tl.load(gate + row // rows_per_vector * D + column, inside)
    tl.store(out + at, tl.load(x + at, inside).to(tl.float32) + gated, inside)


@triton.jit(do_not_specialize=["count", "tokens"])
def _rms_norm_rope(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, rope: tl.tensor, eps: float, count: int, tokens: int,
    X_STRIDE: tl.constexpr, HEAD: tl.constexpr, SPANS: tl.constexpr, SILU: tl.constexpr,
    D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A token's channels are SPANS rows, each normalised alone."""
    row, column, inside = _rows(count, D, ROWS, BLOCK)
    token = row // SPANS
    value = tl.load(x + token * X_STRIDE + row % SPANS * D + column, inside, 0.0).to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / D + eps)
    value *= tl.load(weight + column, column < D, 0.0).to(tl.float32)
    if rope is not None:
        rotation = tl.load(rope + token % tokens * HEAD + column % HEAD, inside, 0.0)
        cos, sin = tl.split(tl.reshape(rotation, (ROWS, BLOCK // 2, 2)))
        real, imaginary = tl.split(tl.reshape(value, (ROWS, BLOCK // 2, 2)))
        value = tl.reshape(tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos), (ROWS, BLOCK))
    tl.store(out + row * D + column, value * tl.sigmoid(value) if SILU else value, inside)


@triton.jit(do_not_specialize=["count"])
def _quantize_rows(
    out: tl.tensor, scales: tl.tensor, x: tl.tensor, count: int,
    X_STRIDE: tl.constexpr, LARGEST: tl.constexpr, MIN_SCALE: tl.constexpr,
    D: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = _rows(count, D, ROWS, BLOCK)
    value = tl.load(x + row * X_STRIDE + column, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(value), 1)[:, None] / LARGEST, MIN_SCALE)
    tl.store(scales + row, scale, row < count)
    # Adding a large power of two leaves three bits of mantissa. The cast alone rounds differently by target.
    value /= scale
    large = (tl.maximum(tl.abs(value), 0.015625).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    large *= 1572864.0  # 1.5 · 2²⁰
    tl.store(out + row * D + column, (value + large - large).to(out.dtype.element_ty), inside)


def _launch(
    kernel: triton.JITFunction, like: Tensor, *args: Any, dtype: torch.dtype | None = None, **named: Any
) -> Tensor:
    out = like.new_empty(like.shape, dtype=dtype)
    count, width = like.shape[:-1].numel(), like.shape[-1]
    block = triton.next_power_of_2(width)
    rows = max(1, PROGRAM_ELEMENTS // block)
    kernel[(triton.cdiv(count, rows),)](out, *args, **named, count=count, D=width, ROWS=rows, BLOCK=block, num_warps=8)
    return out


def _rows_per_vector(x: Tensor, vectors: Tensor) -> int:
    return x.shape[:-1].numel() // len(vectors)


def norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float, centre: bool = True) -> Tensor:
    operands = x.contiguous(), scale.contiguous(), shift.contiguous()
    return _launch(_norm_modulate, x, *operands, eps, rows_per_vector=_rows_per_vector(x, scale), CENTRE=centre)


def gate_residual(x: Tensor, update: Tensor, gate: Tensor, eps: float | None = None) -> Tensor:
    operands = x.contiguous(), update.contiguous(), gate.contiguous()
    return _launch(_gate_residual, x, *operands, eps, rows_per_vector=_rows_per_vector(x, gate))


def _as_rows(x: Tensor) -> tuple[Tensor, int]:
    """Returns x as a matrix, and its row stride. A slice of channels, such as a third of QKV, is not copied."""
    rows = x.flatten(0, -2)
    if rows.stride(1) != 1:
        rows = rows.contiguous()
    # The stride of a single row is arbitrary, and a new value would cause a compilation.
    return rows, rows.stride(0) if len(rows) > 1 else x.stride(-2)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    (rows, stride), scales = _as_rows(x), x.new_empty(x.shape[:-1], dtype=torch.float32)
    constants: dict[str, Any] = {"X_STRIDE": stride, "LARGEST": FP8_MAX, "MIN_SCALE": SMALLEST_SCALE}
    return _launch(_quantize_rows, x, scales, rows, dtype=FP8, **constants), scales


def rms_norm_rope(x: Tensor, weight: Tensor, eps: float, rope: Tensor | None, silu: bool = False) -> Tensor:
    rows, stride = _as_rows(x)
    head = 0 if rope is None else 2 * rope.shape[1]
    spans = x.unflatten(-1, (-1, len(weight)))
    sizes = {"tokens": x.shape[-2], "X_STRIDE": stride, "HEAD": head, "SPANS": spans.shape[-2]}
    return _launch(_rms_norm_rope, spans, rows, weight, rope, eps, **sizes, SILU=silu).flatten(-2)
