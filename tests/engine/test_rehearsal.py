"""The engine on a fake GPU. Each test starts one process and checks much, since the start is the costly part."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rehearsal

PLANTED_FAULTS = Path(__file__).parents[1] / "support/planted_faults.py"
TRANSFORMERS = ["wan-1.3b", "wan-5b", "wan-14b", "channel-split", "role-split", "top-k", "lingbot-30b"]
VERDICTS = {
    "StrayTensor": [
        "a CPU vector in a sum",
        "CPU indices",
        "a CPU bias in attention",
        "a weight left on the meta device",
        "a CPU tensor in a Triton kernel",
    ],
    "HostWait": [
        *("item", "tolist", "bool", "equal", "nonzero", "a boolean mask", "bincount", "unique"),
        *("a copy to the host", "a copy into a host tensor", "a blocking upload", "a tensor from a list", "new_tensor"),
        *("synchronize", "a stream's synchronize", "more waits than a function is allowed"),
    ],
    "GridTooLarge": ["65,536 heads in sparse attention"],
    "OffsetOverflow": ["32-bit offsets past 2^31", "a convolution past 2^31"],
    "RegisterSpill": ["rows too wide for registers"],
    "SharedMemoryOverflow": ["too little shared memory"],
    "passes": [
        *("nothing", "a CPU number in a product", "item of a CPU tensor", "an upload that does not block"),
        *("65,535 heads in sparse attention", "32-bit offsets up to 2^31", "64-bit offsets past 2^31"),
        *("the sampler unipc", "the sampler dmd", "the sampler renoise"),
    ],
}


def operations_by_row(*arguments):
    return {row["work"]: row["operations"] for row in rehearsal.rows(*arguments)}


def test_every_model_runs_at_720p_and_its_work_is_counted():
    rows = operations_by_row("--size", "720p", "--layers", "2")

    for model in TRANSFORMERS:
        for numbers in ("bfloat16", "FP8"):
            for attention in ("dense", "sparse"):
                operations = rows[f"{model}, 720p, {numbers}, a step with {attention} attention"]
                assert ("_scaled_mm" in operations) == (numbers == "FP8")
                assert ("triton sparse_attention" in operations) == (attention == "sparse")
                assert ("triton project" in operations) == ("histc" in operations) == (not model.startswith("wan"))
    for vae in ("wan2.1-vae", "wan2.2-vae"):
        assert {"convolution", "triton rms_norm_rope"} <= rows[f"{vae}, 720p, bfloat16, a latent frame"].keys()

    # A layer has two gated residuals. Each reads two activations and a float32 gate, and writes one activation. The
    # first has one guidance branch, because the branches differ only from the first cross-attention on.
    wan, tokens, width = rows["wan-14b, 720p, bfloat16, a step with dense attention"], 21 * 45 * 80, 5120
    branch = tokens * width * 2
    assert wan["triton gate_residual"] == {"launches": 4, "bytes": 3 * (1 + 2 + 2 + 2) * branch + 4 * width * 4}
    # Cross-attention's result has both branches. It is read, added to the tokens, and written in place.
    assert wan["add_"] == {"launches": 2, "bytes": ((2 + 1 + 2) + (2 + 2 + 2)) * branch}


@pytest.mark.long
def test_lingbot_runs_at_its_published_depth_on_ada():
    """At this depth, the pool of experts has more than 2^31 elements."""
    rows = operations_by_row("--models", "lingbot-30b", "--capability", "89")
    project = rows["lingbot-30b, 480p, bfloat16, a step with dense attention"]["triton project"]
    # Each pair of launches reads one layer's experts, and not the whole pool. A token is read once, and for each of its
    # eight choices a hidden row is written and read and a result is written. The prompts add a little to the video.
    weights = project["launches"] // 2 * 128 * 3 * 768 * 2048 * 2
    activations = 48 * (2 * 31 * 30 * 52) * (2048 + 8 * (2 * 768 + 2048)) * 2
    assert project["bytes"] == pytest.approx(weights + activations, rel=0.02)


def test_each_planted_fault_is_caught_and_each_near_miss_passes(tmp_path):
    environment = os.environ | rehearsal.environment(tmp_path) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, PLANTED_FAULTS], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert json.loads(result.stdout) == {name: verdict for verdict, names in VERDICTS.items() for name in names}
