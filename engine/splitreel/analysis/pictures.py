"""Draws what the experts did in one video."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from splitreel.analysis.inspection import Inspection

COLUMNS, MOST_LAYERS = 7, 6
CELL_INCHES = 1.4


def _evenly_spaced(items: list[Any], most: int) -> list[Any]:
    return [items[index] for index in np.unique(np.linspace(0, len(items) - 1, most).round().astype(int))]


def _colours(count: int) -> Any:
    if count <= 20:
        return colormaps["tab10" if count <= 10 else "tab20"](np.arange(count))[:, :3]
    return colormaps["hsv"](np.arange(count) * 0.618 % 1)[:, :3]  # Consecutive experts get very different hues.


def _layer_label(group: dict[str, Any]) -> str:
    return f"layer {group['layer']}" if group["transformer"] == "transformer" else f"layer {group['layer']} (low)"


def draw_experts(inspection: Inspection, step: int | None, path: Path) -> None:
    """Draws frames, their regions and each token's first choice, at the step nearest to `step` that a layer ran."""
    layers = _evenly_spaced(list(dict.fromkeys(map(_layer_label, inspection.groups))), MOST_LAYERS)
    groups, frames = [group for group in inspection.groups if _layer_label(group) in layers], inspection.video.frames
    times, (_, height, width, _) = _evenly_spaced(list(range(len(inspection.regions))), COLUMNS), frames.shape
    size = CELL_INCHES * len(times) + 2.2, CELL_INCHES * max(height / width, 0.6) * (len(groups) + 2) + 0.6
    figure = Figure(size, layout="constrained")
    rows = figure.subplots(len(groups) + 2, len(times), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for cells, time in zip(rows.T, times, strict=True):
        frame = time * (len(frames) - 1) // max(len(inspection.regions) - 1, 1)
        cells[0].imshow(frames[frame])
        cells[0].set_title(f"frame {frame}", fontsize=9)
        cells[1].imshow(inspection.regions[time], cmap="gray", vmin=0, vmax=max(int(inspection.regions.max()), 1))
    labels = ["video", "regions"]
    for cells, group in zip(rows[2:], groups, strict=True):
        steps = inspection.first_choices[f"{group['transformer']}/{group['layer']}/{group['group']}"]
        shown = list(steps)[len(steps) // 2] if step is None else min(steps, key=lambda each: abs(each + 1 - step))
        colours = _colours(len(group["tokens"]))
        for cell, time in zip(cells, times, strict=True):
            cell.imshow(colours[steps[shown][time].numpy()])
        labels.append(f"{_layer_label(group)}\n{group['group']}\nstep {shown + 1}")
    for cells, label in zip(rows, labels, strict=True):
        cells[0].set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
    if len(counts := {len(group["tokens"]) for group in groups}) == 1 and max(counts) <= 20:
        handles = [Patch(color=colour, label=str(expert)) for expert, colour in enumerate(_colours(max(counts)))]
        figure.legend(handles=handles, title="expert", loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def draw_loads(inspection: Inspection, path: Path) -> None:
    names = list(inspection.shares)
    figure = Figure((5 * len(names), 1.8 + 0.25 * len(inspection.groups) / len(names)), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        groups = [group for group in inspection.groups if group["group"] == name]
        loads = np.full((len(groups), max(len(group["tokens"]) for group in groups)), np.nan)
        for row, group in zip(loads, groups, strict=True):
            row[: len(group["tokens"])] = np.array(group["tokens"]) / (np.mean(group["tokens"]) or 1)
        figure.colorbar(axes.imshow(loads, aspect="auto", vmin=0), label="load, where even is 1")
        axes.set(title=name, xlabel="expert", yticks=range(len(groups)), yticklabels=list(map(_layer_label, groups)))
        axes.locator_params("x", integer=True)
    figure.savefig(path, dpi=100)


def draw_shares(inspection: Inspection, path: Path) -> None:
    figure = Figure((6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, steps in inspection.shares.items():
        axes.plot([step + 1 for step in steps], list(steps.values()), marker=".", label=name)
    axes.set(xlabel="denoising step", ylabel="share of the routed weight", ylim=(0, 1.02))
    axes.locator_params("x", integer=True)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
