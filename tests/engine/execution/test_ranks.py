"""One video on several ranks, each a real process."""

import functools
import itertools
import json
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from compare import error
from splitreel import Engine, GenerationError, Observer, OptionError, VideoRequest
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.device import target
from splitreel.distributed import context
from splitreel.distributed.backends import connect_backend
from splitreel.execution import rank_pool
from splitreel.layers.moe.config import MoEConfig
from splitreel.options import EngineOptions
from splitreel.planning.parallel import ParallelMode, partition_experts
from splitreel.planning.planner import Planner, plan_ranks
from splitreel.planning.traffic import step_traffic
from synthetic import FIXTURES, LINGBOT_30B, WAN_14B, group, recipe, write_configuration, write_lingbot_configuration

GPUS = torch.cuda.device_count()
COUNTS = range(2, min(GPUS, 4) + 1) if GPUS > 1 else (2, 3, 4)
# 35 tokens and 3 heads, of which the first divides by no count of ranks, and the second leaves one of four idle.
ODD = {"prompt": "a red circle", "width": 112, "height": 80, "num_frames": 1, "num_inference_steps": 2, "seed": 3}
ONE_TOKEN = ODD | {"width": 16, "height": 16}
LINGBOT = json.loads((FIXTURES / "lingbot/request.json").read_text())
RECIPES = ("channel-split", "role-split", "top-k")
CASES = [
    *itertools.product(COUNTS, ("experts", "sequence", "guidance"), RECIPES, [ODD | {"expert_budget": 0.6}]),
    *itertools.product(COUNTS, ("sequence", "guidance"), ["a14b"], [ODD | {"num_frames": 9, "width": 16}]),
    *itertools.product(COUNTS, ["experts"], RECIPES[:2], [ODD]),
    *itertools.product(COUNTS[-1:], ["auto"], ["role-split"], [ODD, ONE_TOKEN, ODD | {"guidance_scale": 1}]),
    *itertools.product(COUNTS[-1:], ["guidance"], ["a14b"], [ODD | {"guidance_scale": 4, "guidance_scale_2": 1}]),
    *itertools.product(COUNTS[:2], ("experts", "guidance"), ["lingbot"], [LINGBOT, LINGBOT | {"expert_budget": 0.5}]),
    *itertools.product(COUNTS[-1:], ["auto"], ["demo"], [ODD | {"preset": "fast", "num_inference_steps": 30}]),
    *itertools.product(COUNTS[-1:], ["sequence"], ["ti2v"], [ODD | {"width": 32, "height": 160, "num_frames": 5}]),
]


def devices(count):
    return [f"cuda:{rank}" if GPUS > 1 else "cpu" for rank in range(count)]


@pytest.fixture(scope="module")
def alone(checkpoint):
    return functools.cache(lambda name: Engine.load(checkpoint(name), devices=devices(1), dtype="float32"))


@pytest.fixture(scope="module")
def shared(checkpoint, alone, tmp_path_factory):
    """For a case's number, each rank's results."""
    folder, cases = tmp_path_factory.mktemp("ranks"), []
    for count, mode, name, fields in CASES:
        options = {"model": str(checkpoint(name)), "devices": devices(count), "parallel": mode, "dtype": "float32"}
        cases.append({"options": options, "request": fields})
    (folder / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).parents[2] / "support/every_mode.py"
    processes = [subprocess.Popen([sys.executable, "-P", script, str(rank), folder]) for rank in range(COUNTS[-1])]
    try:
        assert [process.wait(400) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()

    def results(number):
        names = (folder / f"{number}-{rank}" for rank in range(CASES[number][0]))
        return [load_file(f"{name}.safetensors") | json.loads(Path(f"{name}.json").read_text()) for name in names]

    return results


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(len(CASES)), ids=[f"{n}-{mode}-{name}" for n, mode, name, _ in CASES])
def test_every_rank_gets_the_latents_pixels_and_routing_of_one(alone, shared, number):
    _, _, name, fields = CASES[number]
    expected = alone(name).generate(VideoRequest(**fields))
    assert expected.stats.get("skipped", {"steps": True})["steps"]  # or the case of `fast` would show nothing
    for rank in shared(number):
        assert error(rank["latents"], expected.latents) < 1e-5
        assert (rank["pixels"].clamp(-1, 1).add(1).mul(127.5) - torch.from_numpy(expected.frames)).abs().max() < 0.6
        assert rank["loads"] == [
            load | {"entropy": pytest.approx(load["entropy"], abs=1e-5)} for load in expected.stats["expert_loads"]
        ]


def test_the_spatial_rank_holds_no_temporal_expert_and_the_reverse(shared):
    ranks = shared(CASES.index((2, "experts", "channel-split", ODD)))
    groups = [{key.split(".")[4] for key in rank["held"] if "groups" in key and "router" not in key} for rank in ranks]
    assert groups == [{"spatial"}, {"temporal"}]


def test_the_bytes_that_a_plan_shows_are_those_that_cross(checkpoint, shared):
    for number, (count, mode, name, fields) in enumerate(CASES):
        if fields == ODD:
            options = EngineOptions(model=checkpoint(name), devices=devices(count), parallel=mode)
            model = Checkpoint.open(options)
            planned = step_traffic(model.transformers["transformer"], ParallelMode.choose(options, model), [35, 35], 4)
            statistics = count * (count - 1) * sum(8 * (3 + len(load["tokens"])) for load in shared(number)[0]["loads"])
            sent = sum(rank["sent"] for rank in shared(number)) / ODD["num_inference_steps"] - statistics
            assert 0.85 < sent / sum(planned.values()) < 1.05  # the branches share the first block's attention


class Recorder(Observer):
    def __init__(self, at=None, act=None):
        self.states, self.beats, self.at, self.act = [], 0, at, act

    def resumable(self, state):
        self.states.append(state)

    def heartbeat(self):
        self.beats += 1
        if self.beats == self.at:
            self.act()


def followers():
    children = (each.as_dict(["pid", "cmdline"]) for each in psutil.Process().children())
    return [
        psutil.Process(each["pid"]) for each in children if "splitreel.execution.follower" in (each["cmdline"] or ())
    ]


def raising(kind):
    def act():
        raise kind

    return act


@pytest.mark.gpu
def test_two_ranks_stream_resume_cancel_and_come_back_after_one_dies(checkpoint, alone, monkeypatch):
    name, request = "both role-split", VideoRequest(**ODD | {"num_frames": 5, "num_inference_steps": 6})
    expected, threads = alone(name).generate(request), torch.get_num_threads()
    options = {"devices": devices(2), "parallel": "experts", "dtype": "float32"}
    planners = Planner.for_ranks(
        alone(name).checkpoint, devices(1)[0], "float32", None, ParallelMode(2, expert_parallel=True)
    )
    budget = max(plan.smallest_budget for plan in plan_ranks(planners, expected.request))
    with Engine.load(checkpoint(name), **options, memory_budget=budget) as engine:
        video = engine.generate(request, whole := Recorder())
        assert error(video.latents, expected.latents) < 1e-5 and video.stats["cache"]["misses"]
        assert len(video.stats["rank_peak_bytes"]) == 2 and torch.get_num_threads() == threads
        (follower,) = followers()
        if GPUS < 2:
            sockets = [*follower.net_connections(), *psutil.Process().net_connections()]
            assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}

        for beat in (2, 5, whole.beats - 3):  # in the text encoder, the transformer and the VAE
            with pytest.raises(InterruptedError):
                engine.generate(request, stopped := Recorder(beat, raising(InterruptedError)))
            assert len(stopped.states) == (0 if beat <= 5 else 6)
        resumed = engine.generate(request, resume=whole.states[4])
        assert torch.equal(resumed.latents, video.latents) and np.array_equal(resumed.frames, video.frames)
        assert [load["tokens"] for load in resumed.stats["expert_loads"]] == [
            load["tokens"] for load in expected.stats["expert_loads"]
        ]
        assert np.array_equal(engine.generate(request, resume=whole.states[-1]).frames, video.frames)  # in its decode
        assert followers() == [follower]

        with pytest.raises(GenerationError, match="rank 1 was killed by signal 9"):
            engine.generate(request, Recorder(9, follower.kill))
        assert torch.equal(engine.generate(request).latents, video.latents)
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):  # a CPU does not finish a long step first
            patch.setattr(context, "DEFER_SECONDS", -1)
            engine.generate(request, stopped := Recorder(5, raising(InterruptedError)))
        assert stopped.beats == 5 or GPUS > 1
        assert torch.equal(engine.generate(request).latents, video.latents)
        monkeypatch.setattr(rank_pool, "SILENT_SECONDS", 2)
        with pytest.raises(GenerationError, match="rank 1 was silent"):
            engine.generate(request, Recorder(9, lambda: time.sleep(1) or followers()[0].suspend()))
        assert not followers()


@pytest.mark.long
def test_a_follower_that_starts_again_keeps_the_budget_and_closing_leaves_no_socket(monkeypatch):
    """The leader seems to have endless memory, so the budget is what the first follower found free."""
    monkeypatch.setattr(target, "host_available", lambda: 2**60)
    request, sockets, lost = VideoRequest(**ONE_TOKEN), set(psutil.Process().net_connections()), threading.Event()
    with Engine(EngineOptions(devices="cpu,cpu"), on_rank_lost=lambda _: lost.set()) as engine:
        expected = engine.generate(request)
        taken = torch.ones(2**27)  # as the leader's weights do, this takes memory that was free at the start
        followers()[0].kill()
        assert lost.wait(60)
        assert torch.equal(engine.generate(request).latents, expected.latents)
        del taken
    assert set(psutil.Process().net_connections()) <= sockets and not followers()


@pytest.mark.gpu
@pytest.mark.skipif(not GPUS, reason="needs a GPU")
def test_nccl_connects_and_exchanges_on_one_gpu():
    backend = connect_backend(torch.distributed.HashStore(), 0, 1, torch.device("cuda:0"))
    sent, received = torch.arange(32, device="cuda:0").byte(), torch.zeros(32, device="cuda:0").byte()
    backend.alltoall_base(received, sent, [32], [32]).wait()
    assert torch.equal(received, sent)
    backend.abort()


def test_experts_mode_is_refused_on_a_dense_model(checkpoint):
    with pytest.raises(OptionError, match="needs routed experts"):
        Engine.load(checkpoint("wan2.1"), devices="cpu,cpu", parallel="experts")


@pytest.mark.parametrize("seed", range(50))
def test_each_expert_has_one_rank_and_the_ranks_finish_together(seed):
    draw = random.Random(seed)
    counts, ranks = [draw.choice([1, 4, 20, 128]) for _ in range(draw.randint(1, 3))], draw.randint(1, 9)
    groups = [group(f"g{i}", n, draw.randint(1, n), draw.randint(1, 99), [0, 8]) for i, n in enumerate(counts)]
    held = partition_experts(MoEConfig(**recipe("top-k", 8, 8, [0]) | {"groups": groups}), ranks)
    for each in groups:
        assert [expert for rank in held for expert in rank[each["name"]]] == list(range(each["experts"]))
    cost = {each["name"]: each["top_k"] * each["width"] / each["experts"] for each in groups}
    work = [sum(cost[name] * len(some) for name, some in rank.items()) for rank in held]
    assert max(abs(each - sum(work) / ranks) for each in work) <= max(cost.values()) * (1 + 1e-9)


@pytest.mark.parametrize(
    ("sparse", "guidance", "modes"),
    [
        (False, 5, ["one device", "guidance", "sequence", "guidance × sequence"]),
        (False, 1, ["one device", "sequence", "sequence", "sequence"]),
        (True, 5, ["one device", "guidance", "sequence", "guidance × sequence"]),
    ],
)
def test_auto_picks_from_the_model_and_the_devices(tmp_path, sparse, guidance, modes):
    moe = {"moe": recipe("channel-split", 5120, 9216, list(range(40)))} if sparse else {}
    folder, card = write_configuration(tmp_path, [WAN_14B | moe], {}), {"defaults": {"guidance_scale": guidance}}
    options = [EngineOptions(model=folder, model_card=card, devices=["cuda"] * count) for count in (1, 2, 3, 4)]
    assert [str(ParallelMode.choose(each, Checkpoint.open(each))) for each in options] == modes


@pytest.mark.parametrize("count", [2, 4, 8])
def test_auto_gives_lingbot_the_mode_that_exchanges_least(tmp_path, count):
    checkpoint = Checkpoint.open(EngineOptions(model=write_lingbot_configuration(tmp_path, LINGBOT_30B)))
    sent = {}
    for mode in ("auto", "experts", "sequence", "guidance"):
        parallel = ParallelMode.choose(EngineOptions(devices=["cuda"] * count, parallel=mode), checkpoint)
        sent[mode] = sum(step_traffic(checkpoint.transformers["transformer"], parallel, [48_872] * 2, 2).values())
    assert sent["auto"] == min(sent.values()) < sent["experts"] / 2
