"""In a guided step of Wan 14B at 720p the QKV product passes 2³¹ elements, and in each branch alone it does not.

So a kernel with a 32-bit offset goes wrong in the last tokens of the second branch. On a CPU this runs at toy size.
"""

import pytest
import torch

from compare import error
from guided_step import STEP_KINDS, prepare_step, transformer_of
from scales import NARROW_VAE, REAL, TOY, channels
from splitreel import Engine
from synthetic import recipe, write_sparse, write_wan

SCALE = REAL if torch.cuda.is_available() else TOY
LAST_TOKENS = 1024
TOLERANCE = 0.05  # A GPU's libraries may round differently for another batch size, which FP8 and routing magnify.

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """They have two layers, because in the first the branches share their self-attention."""
    if not SCALE.toy and torch.cuda.get_device_properties(0).total_memory < 38 * 2**30:
        pytest.skip("needs a GPU with 40 GB")
    folder = tmp_path_factory.mktemp("models")
    with torch.device(SCALE.device):
        dense = write_wan(folder / "dense", SCALE.wan | {"num_layers": 2}, NARROW_VAE, dtype=torch.bfloat16)
        moe = recipe("role-split", channels(SCALE.wan), SCALE.expert_width, [1])
        return {"dense": dense, "role-split": write_sparse(dense, folder / "role-split", moe)}


def outputs_of_step(engine, density, branches):
    """The velocities, and the last tokens that each module of the last layer gave, with the branches on axis 0.

    With random weights attention adds little to the velocity, so the velocity alone would hide a fault in it.
    """
    step, outputs = prepare_step(engine, SCALE.wan_720p, density, branches), {}
    names = {module: name for name, module in transformer_of(engine).blocks[-1].named_modules(prefix="layer")}

    def record(module, _inputs, output):
        if isinstance(output, torch.Tensor) and output.dim() == 3:
            outputs[names[module]] = output[:, -LAST_TOKENS:].clone()

    hooks = [module.register_forward_hook(record) for module in names]
    outputs["velocity"] = step()
    for hook in hooks:
        hook.remove()
    return outputs


@pytest.mark.parametrize(("model", "kind"), [*(("dense", kind) for kind in STEP_KINDS), ("role-split", "exact")])
def test_a_guided_720p_step_gives_what_each_branch_gives_alone(models, model, kind):
    quantize, density = STEP_KINDS[kind]
    if quantize and not SCALE.toy and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    with Engine.load(models[model], device=SCALE.device, dtype="bfloat16", quantize=quantize) as engine:
        guided = outputs_of_step(engine, density, branches=(0, 1))
        assert {"layer.attn1", "layer.ffn"} <= guided.keys()
        for branch in (0, 1):
            for name, alone in outputs_of_step(engine, density, branches=(branch,)).items():
                assert error(guided[name][branch], alone[0]) < TOLERANCE, f"{name} of branch {branch}"
