"""The few-step samplers, against loops over diffusers' transformer."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from compare import error, load_pipeline
from splitreel import Engine, RequestError, VideoRequest
from synthetic import edit_json

SMALL = {"prompt": "a red circle", "width": 32, "height": 32, "num_frames": 5, "seed": 3}


@torch.inference_mode()
def by_hand(folder, timesteps, move):
    pipeline, generator = load_pipeline(folder), torch.Generator().manual_seed(3)
    text, _ = pipeline.encode_prompt(SMALL["prompt"], do_classifier_free_guidance=False, max_sequence_length=512)
    x = torch.randn(1, 16, 2, 4, 4, generator=generator)
    for now, following in zip(timesteps, [*timesteps[1:], 0], strict=True):
        model = pipeline.transformer_2 if pipeline.transformer_2 and now < 875 else pipeline.transformer
        x = move(x, model(x, torch.tensor([now]), text).sample, now / 1000, following / 1000, generator)
    return x


def test_the_shipped_card_takes_two_euler_steps_on_each_transformer(checkpoint):
    video = Engine.load(checkpoint("a14b"), device="cpu", model_card="lightx2v-4step").generate(VideoRequest(**SMALL))
    assert (video.request.guidance_scale, video.request.guidance_scale_2) == (1, 1)
    expected = by_hand(checkpoint("a14b"), [1000, 937.5, 2500 / 3, 625], lambda x, v, s, t, _: x + (t - s) * v)
    assert error(video.latents, expected) < 1e-5


def test_a_fastwan_checkpoint_is_recognised_and_renoises_at_its_timesteps(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("wan2.1"), tmp_path / "model")
    edit_json(model / "model_index.json", _class_name="WanDMDPipeline")
    path, gate = "transformer/diffusion_pytorch_model.safetensors", {"blocks.0.to_gate_compress.bias": torch.ones(48)}
    save_file(load_file(checkpoint("wan2.1") / path) | gate, model / path)
    engine = Engine.load(model, device="cpu")

    def renoise(x, v, s, t, generator):
        return (1 - t) * (x - s * v) + t * torch.randn(x.shape, generator=generator)

    assert (
        error(engine.generate(VideoRequest(**SMALL)).latents, by_hand(checkpoint("wan2.1"), [1000, 757, 522], renoise))
        < 1e-5
    )
    assert engine.card.resolve(VideoRequest(**SMALL, timesteps="1000; 500")).num_inference_steps == 2
    assert engine.card.resolve(VideoRequest(**SMALL, timesteps="[]", sampler="UniPC")).timesteps == ()
    for fields, cause in (({"num_inference_steps": 4}, "not 4 steps"), ({"sampler": "unipc"}, "unipc takes none")):
        with pytest.raises(RequestError, match=cause):
            engine.card.resolve(VideoRequest(**SMALL, **fields))
    with pytest.raises(ValueError, match="lower than the one before"):
        VideoRequest(**SMALL, timesteps=[500, 1000])
