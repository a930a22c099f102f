import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

# `make gpu-check` installs nothing, and may run where the extra is missing.
pytest.importorskip("imageio_ffmpeg")
pytest.importorskip("accelerate")
pytest.importorskip("tensorboard")

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from compare import error
from shapes import write_clips
from splitreel import Engine, OptionError, VideoRequest
from splitreel.analysis.inspection import inspect
from splitreel.checkpoints import fingerprint
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.checkpoints.writing import copy_checkpoint, new_folder
from splitreel.errors import DataError
from splitreel.media.mp4 import ffmpeg
from splitreel.options import EngineOptions
from splitreel.training import dataset, trainer
from splitreel.training import train as training
from splitreel.training.batches import NoiseRange
from splitreel.training.captions import find_clips
from splitreel.training.monitor import router_warnings
from splitreel.training.options import TrainOptions
from splitreel.training.train import Interrupted, train
from synthetic import edit_json

SETTINGS = {"steps": 4, "batch_size": 4, "learning_rate": 1e-3, "width": 32, "height": 32, "num_frames": 5}
SETTINGS |= {"validation_clips": 2, "save_every": 2}
LOSSES = {"channel-split": {"balance", "z"}, "role-split": {"align", "pull", "push"}, "top-k": {"load"}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Clips of five frames, and one of a single frame."""
    clips = write_clips(tmp_path_factory.mktemp("data") / "clips", 8, frames=6)
    with ffmpeg("-f", "lavfi", "-i", "testsrc=s=90x50", "-frames:v", "3", f"file:{clips}/-odd: name.mp4"):
        (clips / "-odd: name.txt").write_text("a blue square")
    return clips


@pytest.fixture(scope="module")
def run(checkpoint, data, tmp_path_factory):
    def run(model, out=None, **options):
        out = out or tmp_path_factory.mktemp("trained")
        train(str(checkpoint(model)), data, out, TrainOptions(**SETTINGS | options, cache_dir=data.parent / "cache"))
        return out

    return run


def weights(folder, component="transformer"):
    return load_file(folder / component / "diffusion_pytorch_model.safetensors")


def changed(before, after, component="transformer"):
    old, new = weights(before, component), weights(after, component)
    return {key for key in old if not torch.equal(old[key], new[key])}


def curves(folder):
    events = EventAccumulator(str(folder / "logs/transformer"), purge_orphaned_data=False).Reload()
    points = {tag: {point.step: point.value for point in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
    return {tag: [values[step] for step in sorted(values)] for tag, values in points.items()}


def assert_same_run(result, expected, start):
    """Compares the distances moved. AdamW magnifies rounding where a gradient is nearly nothing."""
    moved = [
        torch.cat([(tensor - weights(start)[key]).flatten() for key, tensor in weights(each).items()])
        for each in (result, expected)
    ]
    assert error(*moved) < 2e-3
    for name in ("loss/flow", "loss/validation", "gradient_norm"):
        assert curves(result)[name] == pytest.approx(curves(expected)[name], rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", LOSSES)
def test_training_moves_routers_and_experts_with_the_recipes_losses(checkpoint, run, recipe):
    out = run(recipe, moe_only=True)
    keys, sparse = (
        changed(checkpoint(recipe), out),
        [key for key in weights(out) if ".ffn." in key and ".net." not in key],
    )
    assert keys == {key for key in sparse if not key.endswith("router.bias") or ".generic." in key}
    tags = curves(out)
    assert {tag[5:] for tag in tags if tag.startswith("loss/")} == LOSSES[recipe] | {"flow", "validation"}
    assert any(tag.startswith("entropy/") for tag in tags) and any(tag.startswith("load/") for tag in tags)
    assert Engine.load(out).card.defaults.width == 32
    assert not out.with_name(f"{out.name}.training").exists()


def test_the_warm_up_routes_uniformly(run):
    tags = curves(run("channel-split", router_warmup=2))
    assert [entropy > 0.9999 for entropy in tags["entropy/spatial"]] == [True, True, False, False]


@pytest.mark.parametrize("recipe", ["role-split", "top-k"])
def test_a_run_that_is_stopped_or_crashes_resumes_to_the_same_bits(run, tmp_path, monkeypatch, recipe):
    whole, step, faults = run(recipe), trainer.Trainer.step, {0: "signal", 3: "crash"}

    def faulty(self, number, samples):
        fault = faults.pop(number, None)
        if fault == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        if fault == "crash":
            raise ZeroDivisionError
        return step(self, number, samples)

    monkeypatch.setattr(trainer.Trainer, "step", faulty)
    for failure in (Interrupted, ZeroDivisionError):
        with pytest.raises(failure):
            run(recipe, tmp_path / "out")
        assert not (tmp_path / "out").exists()
    with pytest.raises(OptionError, match="a run with another seed"):
        run(recipe, tmp_path / "out", seed=1)
    (save,) = tmp_path.glob("out.training/state/*")
    assert "coach.ring" in load_file(save)  # Runs that are already saved have this key.
    assert not changed(whole, run(recipe, tmp_path / "out"))
    assert curves(tmp_path / "out")["loss/flow"] == curves(whole)["loss/flow"]


def test_checkpointing_and_micro_batches_change_only_rounding(checkpoint, run):
    assert_same_run(run("top-k", gradient_checkpointing=True, micro_batch=3), run("top-k"), checkpoint("top-k"))


@pytest.mark.long
def test_two_ranks_whole_or_sharded_match_one(checkpoint, run, data, tmp_path):
    teacher = {"teacher": str(checkpoint("wan2.1")), "gradient_checkpointing": True}
    cases = {"role-split": {}, "channel-split": {"router_warmup": 1, "shard": "always"} | teacher}
    cases = [(name, options, tmp_path / name) for name, options in cases.items()]
    given = [
        (str(checkpoint(name)), str(data), str(out), SETTINGS | options | {"cache_dir": str(tmp_path)})
        for name, options, out in cases
    ]
    script = Path(__file__).parents[2] / "support/train_ranks.py"
    with socket.create_server(("127.0.0.1", 0)) as listener:  # torch's own would listen on every address
        world = {"WORLD_SIZE": "2", "MASTER_PORT": str(listener.getsockname()[1]), "MASTER_ADDR": "127.0.0.1"}
        world |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_USE_AGENT_STORE": "True", "ACCELERATE_USE_CPU": "true"}
        store = torch.distributed.TCPStore(
            "127.0.0.1", int(world["MASTER_PORT"]), is_master=True, master_listen_fd=listener.detach()
        )
    environments = (os.environ | world | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"} for rank in "01")
    ranks = [subprocess.Popen([sys.executable, "-P", script, json.dumps(given)], env=each) for each in environments]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0] and store
    finally:
        for rank in ranks:
            rank.kill()
    for name, options, out in cases:
        assert_same_run(out, run(name, **options), checkpoint(name))


def test_each_transformer_trains_on_its_own_noise(checkpoint, run, monkeypatch):
    load, sigmas = trainer.load_batch, []
    monkeypatch.setattr(trainer, "load_batch", lambda *args: sigmas.append((batch := load(*args)).sigmas) or batch)
    out = run("a14b", validation_clips=0)
    assert torch.cat(sigmas[:4]).min() >= 0.875 and torch.cat(sigmas[4:]).max() < 0.875
    assert changed(checkpoint("a14b"), out) and changed(checkpoint("a14b"), out, "transformer_2")


def test_a_model_that_is_its_own_teacher_has_nothing_to_learn(checkpoint, run):
    assert curves(run("wan2.1", teacher=str(checkpoint("wan2.1")), steps=1))["loss/flow"][0] < 1e-10


def test_a_gpus_mixed_precision_keeps_the_routers_in_float32(run, monkeypatch):
    exact = curves(run("role-split", steps=1))["loss/flow"]
    monkeypatch.setattr(training.Accelerator, "autocast", lambda _: torch.autocast("cpu", torch.bfloat16))
    rounded = curves(run("role-split", steps=1))["loss/flow"]
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.02)


def test_clips_are_encoded_once_and_one_that_cannot_be_read_is_named(checkpoint, run, data, tmp_path, monkeypatch):
    run("wan2.1", steps=1)
    more, read, reads = shutil.copytree(data, tmp_path / "more"), dataset.read_windows, []
    (more / "broken.mp4").write_bytes(b"not a video"), (more / "broken.txt").write_text("red")
    monkeypatch.setattr(dataset, "read_windows", lambda path, *args: reads.append(path.name) or read(path, *args))
    with pytest.raises(DataError, match=r"cannot read the clip .*broken\.mp4"):
        train(
            str(checkpoint("wan2.1")), more, tmp_path / "out", TrainOptions(**SETTINGS, cache_dir=data.parent / "cache")
        )
    assert reads == ["broken.mp4"] and sorted(path.name for path in tmp_path.iterdir()) == ["more"]


def test_the_cache_notices_a_change_to_any_tensor_of_an_encoder(checkpoint, tmp_path):
    model, cache = shutil.copytree(checkpoint("wan2.1"), tmp_path / "model"), tmp_path / "cache"
    clips, name = find_clips(write_clips(tmp_path / "clips", 1, frames=5)), "encoder.conv_out.bias"
    (path,) = model.glob("vae/*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}

    def latents():
        opened = Checkpoint.open(EngineOptions(model=model))
        size = opened.card.resolve(VideoRequest(prompt="any", width=32, height=32, num_frames=5))
        encoded = dataset.encode_dataset(clips, opened, size, cache, training.Accelerator())
        return dataset.read_cached(encoded.clips[0][0].latents)

    with pytest.MonkeyPatch.context() as patch:  # A sample of a real file misses most of it, as it now does here.
        patch.setattr(fingerprint, "SAMPLE_BYTES", 1)
        patch.setattr(fingerprint, "SAMPLES", 1)
        before = latents()
        save_file(tensors | {name: tensors[name] + 1}, path, {"format": "pt"})
        assert not torch.equal(latents(), before)


@pytest.mark.parametrize(("recipe", "losses"), [("channel-split", {"balance", "z"}), (None, set())])
def test_the_stored_recipe_decides_the_losses_whatever_the_router_is(checkpoint, data, tmp_path, recipe, losses):
    config = shutil.copytree(checkpoint("top-k"), tmp_path / "model") / "transformer/config.json"
    edit_json(config, moe=json.loads(config.read_text())["moe"] | {"format": 2, "recipe": recipe})
    options = TrainOptions(**SETTINGS | {"steps": 1, "validation_clips": 0}, cache_dir=data.parent / "cache")
    train(str(tmp_path / "model"), data, tmp_path / "out", options)
    assert {tag[5:] for tag in curves(tmp_path / "out") if tag.startswith("loss/")} == losses | {"flow"}
    assert json.loads((tmp_path / "out/transformer/config.json").read_text())["moe"]["recipe"] == recipe


def test_a_transformer_that_is_not_trained_keeps_its_prototypes(checkpoint, tmp_path):
    model, name = shutil.copytree(checkpoint("deep role-split"), tmp_path / "model"), "prototypes.safetensors"
    save_file({"transformer_2/0/semantic": torch.randn(20, 64)}, model / "transformer_2" / name)
    with new_folder(tmp_path / "out") as folder:
        copy_checkpoint(Checkpoint.open(EngineOptions(model=model)), folder, rewritten=["transformer"])
    assert (tmp_path / "out/transformer_2" / name).read_bytes() == (model / "transformer_2" / name).read_bytes()


def damage(path, how):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] if how == "cut" else data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.long
def test_damaged_cache_files_are_made_again(checkpoint, data, tmp_path):
    options = TrainOptions(**SETTINGS | {"steps": 1}, cache_dir=tmp_path / "cache")
    train(str(checkpoint("wan2.1")), data, tmp_path / "first", options)
    sound = {path: load_file(path)["encoded"].clone() for path in sorted(options.cache_dir.iterdir())}
    for number, path in enumerate(list(sound)[::3]):
        damage(path, ("cut", "flipped")[number % 2])
    train(str(checkpoint("wan2.1")), data, tmp_path / "second", options)
    assert all(torch.equal(load_file(path)["encoded"], tensor) for path, tensor in sound.items())
    assert not changed(tmp_path / "first", tmp_path / "second")


def test_a_damaged_or_older_save_is_named_and_kept(run, tmp_path, monkeypatch):
    step, steps = trainer.Trainer.step, []

    def crash_in_the_second_transformer(self, number, samples):
        steps.append(number)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return step(self, number, samples)

    def resume():
        return run("a14b", tmp_path / "out", steps=2, save_every=1)

    monkeypatch.setattr(trainer.Trainer, "step", crash_in_the_second_transformer)
    with pytest.raises(KeyboardInterrupt):
        resume()
    folder = tmp_path / "out.training"
    state, settings = folder / "state/transformer_2-1-1-of-1.safetensors", folder / "settings.json"
    cases = [(state, "cut"), (state, "flipped"), (folder / "transformer_2.step", "cut"), (settings, "cut")]
    for path, how in [*cases, (folder / "transformer/diffusion_pytorch_model.safetensors", "flipped")]:
        sound = path.read_bytes()
        damage(path, how)
        with pytest.raises(DataError, match=f"{path} is .*damaged"):
            resume()
        path.write_bytes(sound)

    sound = settings.read_text()
    settings.write_text(json.dumps({name: value for name, value in json.loads(sound).items() if name != "format"}))
    with pytest.raises(OptionError, match="another release"):
        resume()
    settings.write_text(sound)
    assert weights(resume()) and steps == [0, 1, 0, 1, 1]


def test_every_window_is_used_and_no_clip_is_in_both_training_and_validation(checkpoint, tmp_path, monkeypatch):
    clips, seen = write_clips(tmp_path / "clips", 2, frames=15), {"step": set(), "validate": set()}
    for path in list(clips.iterdir()):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))

    def watching(name, method):
        def watched(self, *arguments):
            seen[name] |= {sample.example.latents.stem for sample in arguments[-1]}
            return method(self, *arguments)

        return watched

    for name in seen:
        monkeypatch.setattr(trainer.Trainer, name, watching(name, getattr(trainer.Trainer, name)))
    options = TrainOptions(**SETTINGS | {"steps": 2, "validation_clips": 1}, cache_dir=tmp_path / "cache")
    train(str(checkpoint("wan2.1")), clips, tmp_path / "out", options)
    assert len(seen["step"]) == len(seen["validate"]) == 3
    assert {name[:40] for name in seen["step"]}.isdisjoint(name[:40] for name in seen["validate"])


def test_a_caption_that_is_too_long_is_cut_only_when_asked(checkpoint, tmp_path):
    clips = write_clips(tmp_path / "clips", 1, frames=5)
    (caption,) = clips.glob("*.txt")
    caption.write_text("red " * 600)
    options = SETTINGS | {"steps": 1, "validation_clips": 0, "cache_dir": tmp_path / "cache"}
    with pytest.raises(DataError, match=f"{caption.stem}.* tokens long.*--truncate-captions"):
        train(str(checkpoint("wan2.1")), clips, tmp_path / "out", TrainOptions(**options))
    train(str(checkpoint("wan2.1")), clips, tmp_path / "out", TrainOptions(**options, truncate_captions=True))
    assert changed(checkpoint("wan2.1"), tmp_path / "out")


def test_a_model_that_cannot_fit_is_refused_with_its_need(run, monkeypatch):
    monkeypatch.setattr(training, "host_available", lambda: 1000)
    with pytest.raises(OptionError, match=r"transformer needs [\d.]+MiB.*--gradient-checkpointing"):
        run("top-k")


def test_an_inspection_counts_the_prompts_branch_at_each_step(checkpoint):
    request = VideoRequest(prompt="red", width=48, height=32, num_frames=5, num_inference_steps=6, seed=0)
    seen = inspect(Engine.load(checkpoint("deep role-split"), device="cpu"), request, regions=3)
    steps = list(seen.shares["semantic"])
    assert 0 < steps[0] < steps[-1] == 5  # only the second transformer is sparse
    assert [seen.shares["semantic"][step] + seen.shares["generic"][step] for step in steps] == pytest.approx(
        [1] * len(steps)
    )
    assert {sum(group["tokens"]) for group in seen.groups} == {12 * len(steps) * k for k in (2, 6)}
    assert all(abs(group["similarity"]) < 0.05 for group in seen.groups)  # random experts


@pytest.mark.parametrize(("low", "high"), [(0, 0.875), (0.875, 1), (0, 1)])
def test_a_noise_range_spans_its_transformers_sigmas(low, high):
    assert [NoiseRange(low, high, 12).at(share) for share in (0, 1)] == pytest.approx([low, high])
    assert NoiseRange(0, 1, 3).at(0.5) == 0.75


def test_a_uniform_router_and_a_dead_expert_are_named():
    load = {"layer": 2, "group": "spatial", "tokens": [500, 500, 500], "entropy": 0.9}
    assert router_warnings(load) == [] and "stays uniform in layer 2" in router_warnings(load | {"entropy": 0.999})[0]
    assert router_warnings(load | {"tokens": [900, 1, 600]}) == ["dead experts in layer 2, group spatial: 1"]
