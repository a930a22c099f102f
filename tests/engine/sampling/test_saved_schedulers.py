"""A Wan folder saved with another of diffusers' schedulers gives what `WanPipeline` makes of it."""

import json
import shutil

import diffusers
import pytest
import torch

from compare import error, load_pipeline
from splitreel import CheckpointError, Engine, Observer, RequestError, VideoRequest
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.options import EngineOptions
from splitreel.sampling.config import SHIFT_SETTINGS, SchedulerConfig
from splitreel.sampling.samplers import SAMPLERS
from splitreel.sampling.state import ResumeState
from splitreel_server.commands.doctor import model as doctor
from synthetic import WAN_1_3B, edit_json

pytestmark = pytest.mark.filterwarnings("ignore:__array:DeprecationWarning")  # diffusers gives tensors to NumPy

SMALL = {"prompt": "a red circle", "width": 32, "height": 32, "num_frames": 5, "num_inference_steps": 4}
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
EULER = "FlowMatchEulerDiscreteScheduler"
# KDPM2 takes a second to set up a thousand training timesteps.
USUAL = {"flow_shift": FLOW, "shift": {"shift": 3.0}, None: {"num_train_timesteps": 30}}
CASES = [(name, USUAL[setting]) for name, setting in SHIFT_SETTINGS.items()]
CASES += [
    (EULER, {"shift": 5.0, "stochastic_sampling": True}),
    (EULER, {"shift": 2.0, "shift_terminal": 0.1, "use_karras_sigmas": True, "flow_shift": 7.0}),
    ("DPMSolverMultistepScheduler", FLOW | {"algorithm_type": "sde-dpmsolver++"}),
    ("DPMSolverSinglestepScheduler", FLOW | {"solver_order": 3}),
    ("UniPCMultistepScheduler", FLOW | {"solver_order": 3, "disable_corrector": [1]}),
]


def saved_with(source, folder, name, settings):
    shutil.copytree(source, folder)
    getattr(diffusers, name).from_config(settings).save_pretrained(folder / "scheduler")
    edit_json(folder / "model_index.json", scheduler=["diffusers", name])
    return folder


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_each_scheduler_steps_as_in_diffusers_and_resumes_with_the_same_bits(name, settings):
    def velocity(latents, timestep):
        return torch.sin(latents + timestep / 300)

    shape, theirs = (1, 4, 2, 4, 4), getattr(diffusers, name).from_config(settings)
    config = SchedulerConfig.model_validate(json.loads(theirs.to_json_string()))
    request = VideoRequest(prompt="any", num_inference_steps=6, seed=3, flow_shift=config.saved_shift)
    theirs.set_timesteps(6)
    theirs.set_begin_index(0)
    expected = torch.randn(shape, generator=torch.manual_seed(3))
    for timestep in theirs.timesteps:
        expected = theirs.step(velocity(expected, timestep), timestep, expected, return_dict=False)[0]

    def run(resume=None):
        sampler = SAMPLERS["scheduler"](config, request, shape)
        states = [resume or ResumeState(0, sampler.noise(), {}, {})]
        if resume:
            sampler.restore(resume.history)
        for step in range(states[0].done, len(sampler.timesteps)):
            latents = states[-1].latents
            latents = sampler.step(step, velocity(latents, sampler.timesteps[step]), latents)
            states.append(ResumeState(step + 1, latents, sampler.history(), {}))
        return states

    def stored(state):
        return ResumeState.from_bytes(state.to_bytes(), torch.device("cpu"))

    states = run()
    assert torch.equal(states[-1].latents, expected)
    for state in states[1:-1]:
        resumed = run(stored(state))
        assert torch.equal(resumed[-1].latents, expected)
        assert torch.equal(run(stored(resumed[1]))[-1].latents, expected)


@pytest.mark.parametrize(
    ("name", "settings", "timesteps"),
    [(EULER, {"shift": 5.0}, 4), ("FlowMatchHeunDiscreteScheduler", {"shift": 3.0}, 7)],
)
def test_a_folder_gives_what_the_pipeline_makes_of_it(checkpoint, tmp_path, name, settings, timesteps):
    class Progress(Observer):
        def progress(self, stage, done, total):
            if stage == "denoise":
                self.last = done, total

    folder, progress = saved_with(checkpoint("a14b"), tmp_path / "model", name, settings), Progress()
    video = Engine.load(folder, device="cpu").generate(VideoRequest(**SMALL, negative_prompt="", seed=3), progress)
    expected = load_pipeline(folder)(**SMALL, generator=torch.manual_seed(3), output_type="latent").frames
    assert error(video.latents, expected) < 1e-5 and progress.last == (timesteps, timesteps)


def test_a_request_may_change_the_shift_or_go_back_to_unipc(checkpoint, tmp_path):
    folder = saved_with(checkpoint("wan2.1"), tmp_path / "euler", EULER, {"shift": 5.0})
    other_shift = saved_with(checkpoint("wan2.1"), tmp_path / "other", EULER, {"shift": 3.0})

    def latents(model, **fields):
        return Engine.load(model, device="cpu").generate(VideoRequest(**SMALL, seed=3, **fields)).latents

    assert torch.equal(latents(folder, flow_shift=3), latents(other_shift))
    assert torch.equal(latents(folder, flow_shift=3, sampler="unipc"), latents(checkpoint("wan2.1")))
    with pytest.raises(RequestError, match="has no shift"):
        latents(saved_with(folder, tmp_path / "none", "LTXEulerAncestralRFScheduler", {}), flow_shift=3)


def test_the_saved_shift_holds_for_a_published_model_and_model_index_names_the_class(checkpoint, tmp_path, caplog):
    folder = saved_with(checkpoint("wan2.1"), tmp_path / "model", EULER, {"shift": 5.0})
    edit_json(folder / "transformer/config.json", **WAN_1_3B, attention_head_dim=128)
    edit_json(folder / "model_index.json", scheduler=["diffusers", "FlowMatchLCMScheduler"])
    model = Checkpoint.open(EngineOptions(model=folder))
    assert (model.card.defaults.flow_shift, model.card.defaults.guidance_scale) == (5, 6)
    assert model.scheduler.class_name == "FlowMatchLCMScheduler" and "FlowMatchLCMScheduler is used" in caplog.text

    edit_json(folder / "model_index.json", scheduler=["diffusers", "DiffusionPipeline"])
    with pytest.raises(CheckpointError, match="unknown model class 'DiffusionPipeline'"):
        Checkpoint.open(EngineOptions(model=folder))
    edit_json(folder / "scheduler/scheduler_config.json", use_dynamic_shifting=True)
    with pytest.raises(CheckpointError, match="use_dynamic_shifting"):
        Checkpoint.open(EngineOptions(model=folder))


def test_unipc_with_dynamic_shifting_is_refused_at_load_and_not_by_every_job(checkpoint, tmp_path):
    settings = FLOW | {"use_dynamic_shifting": True}
    folder = saved_with(checkpoint("wan2.1"), tmp_path / "model", "UniPCMultistepScheduler", settings)
    with pytest.raises(CheckpointError, match="use_dynamic_shifting"):
        Checkpoint.open(EngineOptions(model=folder))


@pytest.mark.long
def test_the_doctor_compares_a_scheduler_that_adds_noise(checkpoint, tmp_path):
    folder = saved_with(checkpoint("wan2.1"), tmp_path / "model", EULER, {"shift": 5.0, "stochastic_sampling": True})
    finding = doctor.compare(EngineOptions(model=folder, devices="cpu"))
    assert finding.verdict == "ok" and "those of diffusers" in finding.text
