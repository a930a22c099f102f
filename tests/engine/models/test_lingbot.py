"""LingBot-Video, against what its reference implementation computed on a tiny checkpoint."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from compare import error
from splitreel import CheckpointError, Engine, Observer, RequestError, VideoRequest
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.layers.runtime import Runtime, Tokens
from splitreel.models.lingbot.config import EXAMPLE
from splitreel.models.prompts import branch_prompts
from splitreel.models.transformer import predict
from splitreel.options import EngineOptions
from splitreel.planning.planner import Planner
from splitreel.planning.report import Rates, report
from splitreel.sampling.samplers import UniPC
from synthetic import FIXTURES, LINGBOT_30B, edit_json, write_lingbot_configuration

MODEL = FIXTURES / "lingbot/model"
EXPECTED = load_file(FIXTURES / "lingbot/expected.safetensors")
REQUEST = VideoRequest(**json.loads((FIXTURES / "lingbot/request.json").read_text()))


@pytest.fixture(scope="module")
def engine(device):
    return Engine.load(MODEL, device=device, dtype="float32")


def check(video):
    assert error(video.latents, EXPECTED["latents"]) < 1e-4
    assert (torch.from_numpy(video.frames).int() - EXPECTED["frames"]).abs().max() <= 1


@pytest.mark.gpu
def test_the_text_the_schedule_and_the_first_velocity_are_the_references(engine, device):
    request, model = engine.card.resolve(REQUEST), engine.networks.transformers["transformer"]
    sampler = UniPC(engine.checkpoint.scheduler, request, engine.checkpoint.latent_shape(request))
    assert error(sampler.sigmas, EXPECTED["sigmas"]) < 1e-7 and torch.equal(sampler.timesteps, EXPECTED["timesteps"])
    noise = sampler.noise()
    assert torch.equal(noise, EXPECTED["noise"])
    texts = engine.networks.text.encode_branches(list(branch_prompts(request, engine.checkpoint.text_encoder).values()))
    assert error(texts[0][None], EXPECTED["prompt_embeds"]) < 1e-5
    run = Runtime(engine.target.kernels, Tokens(model.lengths(texts, noise.shape)))
    inputs = noise.to(device), sampler.timesteps[0].to(device), model.prepare(texts, noise.shape, run)
    assert error(predict(model, *inputs, run, lambda: None)[:1], EXPECTED["first_velocity"]) < 1e-5


@pytest.mark.gpu
def test_the_video_is_the_references_also_in_the_smallest_budget(engine, device):
    check(resident := engine.generate(REQUEST))
    smallest = engine.planner.smallest_budget(resident.request)
    check(streamed := Engine.load(MODEL, device=device, dtype="float32", memory_budget=smallest).generate(REQUEST))
    assert streamed.stats["cache"]["misses"] and torch.equal(streamed.latents, resident.latents)


@pytest.mark.gpu
def test_the_triton_kernels_give_the_reference_kernels_latents(device):
    short = REQUEST.model_copy(update={"num_inference_steps": 1, "num_frames": 1, "width": 16, "negative_prompt": ""})
    reference, triton = (
        Engine.load(MODEL, device=device, dtype="float32", kernels=name) for name in ("torch", "triton")
    )
    assert error(triton.generate(short).latents, reference.generate(short).latents) < 1e-4


@pytest.mark.gpu
def test_in_bfloat16_the_sigma_is_rounded_before_it_becomes_a_timestep(engine, device):
    def velocity(engine, timestep):
        model, noise = engine.networks.transformers["transformer"], EXPECTED["noise"].to(device)
        texts, run = [EXPECTED["prompt_embeds"][0].to(device, engine.target.dtype)], Runtime(engine.target.kernels)
        timestep = torch.tensor(timestep, device=device)
        return predict(model, noise, timestep, model.prepare(texts, noise.shape, run), run, lambda: None)

    rounded = Engine.load(MODEL, device=device, dtype="bfloat16")
    assert torch.equal(velocity(rounded, 999), velocity(rounded, 1000))
    assert error(velocity(rounded, 999), velocity(engine, 1000)) < 0.06


def test_a_distilled_checkpoint_gets_its_own_sampler_and_resumes_with_the_same_noise(tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "model")
    (model / "scheduler/scheduler_config.json").write_text('{"_class_name": "DMDStudentScheduler", "ddim_eta": 1.0}')
    engine, states = Engine.load(model, device="cpu"), []
    request = VideoRequest(**REQUEST.model_dump(include={"prompt", "width", "height", "num_frames", "seed"}))
    video = engine.generate(request, type("Keep", (Observer,), {"resumable": lambda _, state: states.append(state)})())
    assert (video.request.sampler, video.request.num_inference_steps, video.request.guidance_scale) == ("dmd", 8, 1)
    assert error(video.latents, EXPECTED["dmd_latents"]) < 1e-4
    state = type(states[2]).from_bytes(states[2].to_bytes(), "cpu")
    assert torch.equal(engine.generate(request, resume=state).latents, video.latents)


def test_a_prompt_is_a_json_object_as_text_or_as_itself(engine):
    assert VideoRequest(prompt={"scene": "狐"}).prompt == '{"scene": "狐"}'
    check(engine.generate(VideoRequest(**REQUEST.model_dump() | {"prompt": json.loads(REQUEST.prompt)})))
    check(engine.generate(REQUEST.model_copy(update={"prompt": "\ufeff" + REQUEST.prompt})))
    for prompt, cause in (("a kite", "needs a JSON object"), ("[1]", "needs a JSON"), ('{"a": 1,}', "not valid JSON")):
        with pytest.raises(RequestError, match=cause) as refusal:
            engine.generate(VideoRequest(prompt=prompt))
        assert str(refusal.value).endswith(EXAMPLE)
    assert engine.checkpoint.resolve(VideoRequest(prompt=EXAMPLE)).num_frames == 121


@pytest.mark.gpu
def test_a_band_is_as_good_as_its_two_best(kernels, device):
    values = torch.tensor([[0.9, 0.0, 0.1, 0.5, 0.6, 0.0, 0.4, 0.4, 0.4]], device=device)  # bands of 1.0, 1.1 and 0.8
    assert [kernels.top_experts(values, 3, 3, kept).tolist() for kept in (1, 2)] == [[[4, 3, 5]], [[0, 4, 3]]]
    tied = torch.randint(-3, 4, (2, 70, 128), device=device) / 4
    assert torch.equal(kernels.top_experts(tied, 8, 4, 2), Runtime().kernels.top_experts(tied, 8, 4, 2))


def test_only_the_language_half_is_built_and_a_missing_tensor_has_the_checkpoints_name(engine, tmp_path):
    assert all(key.startswith("model.language_model.") for key in engine.networks.text.model.state_dict())
    model = shutil.copytree(MODEL, tmp_path / "model")
    edit_json(model / "transformer/config.json", mlp_only_layers=[])
    with pytest.raises(CheckpointError, match=r"blocks\.1\.ffn\.experts\.w3 is missing"):
        Engine.load(model)


def test_the_real_configuration_has_thirty_billion_parameters_and_fits_24_gib(tmp_path):
    checkpoint = Checkpoint.open(EngineOptions(model=write_lingbot_configuration(tmp_path, LINGBOT_30B)))
    with torch.device("meta"):
        model = checkpoint.build("transformer")
    assert sum(parameter.numel() for parameter in model.parameters()) == 30_084_512_320
    request = checkpoint.card.resolve(VideoRequest(prompt=EXAMPLE))
    assert (request.width, request.height, request.num_frames, request.fps) == (832, 480, 121, 24)
    plan = report([Planner(checkpoint, "cuda", "bfloat16", 24 * 2**30)], request, Rates(25e9, 150e12))
    assert plan.peak_bytes <= 0.9 * 24 * 2**30 and plan.vae_strip_rows is None and plan.stall_seconds_per_step == 0
