import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "support/compile_kernels.py"
CAPABILITIES = [90, *(pytest.param(capability, marks=pytest.mark.long) for capability in (80, 89, 120))]


@pytest.fixture(scope="module", params=CAPABILITIES)
def compiled(request, tmp_path_factory):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run([sys.executable, SCRIPT, str(request.param)], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    return request.param, [json.loads(line) for line in result.stdout.splitlines()]


def test_every_kernel_compiles_with_no_spills_and_fits_shared_memory(compiled):
    capability, kernels = compiled
    names = {"_norm_modulate", "_gate_residual", "_rms_norm_rope", "_count", "_place", "_project", "_combine"}
    names |= {"_top_experts", "_sparse_attention"} | ({"_quantize_rows"} if capability > 80 else set())
    assert {kernel["name"] for kernel in kernels} == names


def test_matmuls_are_pipelined_and_use_wgmma_on_hopper(compiled):
    capability, kernels = compiled
    matmuls = [
        each for each in kernels if each["name"] in ("_project", "_sparse_attention") and "bfloat16" in each["dtype"]
    ]
    assert {(kernel["wgmma"], kernel["pipelined"]) for kernel in matmuls} == {(capability == 90, True)}
    assert (len(matmuls), sum(kernel["fp8"] for kernel in matmuls)) == ((7, 2) if capability > 80 else (5, 0))


def test_float32_is_never_rounded_to_tf32(compiled):
    assert not any(kernel["tf32"] for kernel in compiled[1])


def test_a_new_token_count_compiles_nothing(compiled):
    assert {kernel["tokens"] for kernel in compiled[1]} == {70}
