import random
import re

import pytest
import torch

from splitreel import RequestError, VideoRequest
from splitreel.checkpoints.checkpoint import Checkpoint
from splitreel.device.host_memory import host_available, private_bytes
from splitreel.options import EngineOptions
from splitreel.planning.planner import Planner, strip_rows
from splitreel.planning.report import Rates, report
from synthetic import LINGBOT_30B, TI2V_VAE, WAN_5B, WAN_14B, recipe, write_configuration, write_lingbot_configuration

GIB = 2**30
ROLE_SPLIT = recipe("role-split", 5120, 1536, list(range(16, 35, 2)))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Real models' configurations, with no weights."""
    models = {
        "a14b": ([WAN_14B, WAN_14B], {}),
        "role-split": ([WAN_14B, WAN_14B | {"moe": ROLE_SPLIT}], {}),
        "channel-split": ([WAN_14B | {"moe": recipe("channel-split", 5120, 6912, list(range(40)))}], {}),
        "5b": ([WAN_5B], TI2V_VAE),
    }
    folders = {name: write_configuration(tmp_path_factory.mktemp("real"), *parts) for name, parts in models.items()}
    folders["lingbot"] = write_lingbot_configuration(
        tmp_path_factory.mktemp("real"), LINGBOT_30B | {"mlp_only_layers": [0]}
    )
    return {name: Checkpoint.open(EngineOptions(model=folder)) for name, folder in folders.items()}


def resolved(checkpoint, **fields):
    return checkpoint.card.resolve(VideoRequest(prompt="any", **fields))


@pytest.mark.parametrize("name", ["a14b", "role-split", "channel-split", "5b", "lingbot"])
def test_the_inventory_has_every_parameter_of_the_real_modules(real, name):
    checkpoint = real[name]
    with torch.device("meta"):
        modules = {name: checkpoint.build(name) for name in checkpoint.components}
    planner = Planner(checkpoint, "cuda", "bfloat16", None)
    sizes = {
        key: parameter.numel() * (4 if set(getattr(module, "FLOAT32", ())) & set(key.split(".")) else 2)
        for name, module in modules.items()
        for key, parameter in module.named_parameters(name)
    }
    for unit in planner.units:
        parts = tuple(f"{unit.component}.{part}." for part in unit.parts)
        assert sum(size for key, size in sizes.items() if key.startswith(parts)) == unit.items * unit.item_bytes, unit
    del sizes[f"text_encoder.{checkpoint.text_encoder.VOCABULARY}"]
    assert planner.fixed_bytes + planner.plan(resolved(checkpoint)).layout.device_bytes == sum(sizes.values())


@pytest.mark.parametrize("name", ["a14b", "role-split"])
@pytest.mark.parametrize("size", [{"width": 832, "height": 480}, {"width": 1280, "height": 720}])
def test_a14b_and_its_hundred_expert_upcycling_fit_in_24_gib_untiled(real, name, size):
    planner = Planner(real[name], "cuda", "bfloat16", 24 * GIB)
    plan = report([planner], resolved(real[name], **size), Rates(link=25e9, compute=150e12))
    assert 20 * GIB < plan.peak_bytes <= 21.6 * GIB
    assert plan.vae_strip_rows is None and plan.stall_seconds_per_step == 0
    slow = report([planner], resolved(real[name], **size), Rates(link=1e8, compute=150e12))
    assert slow.stall_seconds_per_step == slow.streamed_bytes_per_step / 1e8 - slow.compute_seconds_per_step > 0


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_keeps_its_budget_and_a_refusal_names_the_smallest_that_works(real, seed):
    draw = random.Random(seed)
    checkpoint, device = draw.choice(list(real.values())), draw.choice([("cuda", "bfloat16"), ("cpu", "float32")])
    size = {"width": 32 * draw.randint(1, 40), "height": 32 * draw.randint(1, 30)}
    request = resolved(checkpoint, **size, num_frames=4 * draw.randint(0, 30) + 1, guidance_scale=draw.choice([1, 5]))

    def plan(budget):
        return Planner(checkpoint, *device, budget).plan(request)

    everything = plan(None)
    smallest = everything.smallest_budget
    with pytest.raises(RequestError) as refusal:
        plan(smallest - 3)
    named = EngineOptions(memory_budget=re.search(r"smallest that can is (\S+)", str(refusal.value))[1]).memory_budget
    assert smallest <= named < 1.01 * smallest

    enough = int(everything.peak_bytes / 0.9) + 2
    assert plan(enough).layout.resident == everything.layout.resident and plan(enough).strip_rows is None
    for budget in (smallest, draw.randint(smallest, 2 * smallest), draw.randint(smallest, enough)):
        layout = (each := plan(budget)).layout
        assert each.peak_bytes <= 0.9 * budget
        for units in layout.by_kind().values():
            assert len({layout.resident[unit] for unit in units}) == 1 or not units[0].experts
        if each.strip_rows:  # only when whole frames do not fit beside the fewest weights
            fewest = plan(smallest).fixed_bytes + Planner(checkpoint, *device, None).layout(0, 1).device_bytes
            assert fewest + max(everything.activation_bytes.values()) > 0.9 * budget


def test_strips_cover_every_row_and_overlap():
    for height in range(9, 140):
        for most in range(8, height):
            strips = strip_rows(height, most)
            assert (strips[0].start, strips[-1].stop, {len(strip) for strip in strips}) == (0, height, {most})
            assert all(most > a.stop - b.start >= most // 4 for a, b in zip(strips, strips[1:], strict=False))  # noqa: RUF007


@pytest.mark.parametrize(("text", "size"), [("24GiB", 24 * GIB), ("24 gb", 24 * 10**9), ("1.5gib", 1.5 * GIB), (9, 9)])
def test_a_budget_is_read_as_people_write_it(text, size):
    assert EngineOptions(memory_budget=text).memory_budget == size


@pytest.mark.parametrize("text", ["1,5GiB", "24G", "lots", "0", "-1GiB", "24Gbit", "1e9"])
def test_a_budget_that_could_be_misread_is_refused(text):
    with pytest.raises(ValueError, match="memory_budget"):
        EngineOptions(memory_budget=text)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat"),
    [
        ("0::/pod/box", "pod", "memory.max", "anon"),
        ("4:memory:/docker/x", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_limit_bounds_the_hosts_memory(tmp_path, line, folder, limit, stat):
    (tmp_path / folder / "box").mkdir(parents=True)
    (tmp_path / folder / "box/memory.max").write_text("max\n")
    (tmp_path / folder / limit).write_text("5000000\n")
    (tmp_path / folder / "memory.stat").write_text(f"file 4000000\n{stat} 1000000\n")
    (tmp_path / "membership").write_text(f"7:cpu,cpuacct:/other\n{line}\n")
    assert host_available(tmp_path, tmp_path / "membership") == 4_000_000
    (tmp_path / folder / "memory.stat").unlink()
    assert host_available(tmp_path, tmp_path / "membership") == pytest.approx(5_000_000 - private_bytes(), abs=2**22)
