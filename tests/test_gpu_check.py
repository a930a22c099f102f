"""`make gpu-check` ends in time whatever its groups do, and `make gpu-kit` gathers all that it needs."""

import ast
import json
import os
import subprocess
import sys
import threading
import time
import zipfile
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import gpu_check
import gpu_kit
import run
from server import until
from stage_runner import Group, StageRunner, all_passed

ROOT = Path(__file__).parents[1]
# It ignores the interrupt, and leaves behind a file and a child that holds its output open.
HANG = 'trap "" INT; touch "$TMPDIR/checkpoint"; sleep 600 & echo "$! $TMPDIR"; wait'


def shell(name, script):
    return Group(name, ["sh", "-c", script])


def read_results(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failure_a_crash_and_a_hang_skip_nothing_and_leave_nothing_behind(tmp_path):
    groups = [
        shell("hangs", HANG),
        shell("fails", r"printf 'not text: \377'; exit 5"),
        shell("crashes", "kill -KILL $$"),
        shell("sees the results so far", f"test $(wc -l < {tmp_path}/results.jsonl) = 3"),
    ]
    outcomes = StageRunner(tmp_path, os.environ, grace_seconds=0.2).run(groups, time.monotonic() + 8)
    assert list(outcomes.values()) == ["timed out", "failed", "failed", "passed"] and not all_passed(outcomes)
    assert {result["group"]: result["outcome"] for result in read_results(tmp_path)} == outcomes

    log = (tmp_path / "check.log").read_text().splitlines()
    _, child, scratch = log[1].split()
    until(lambda: has_ended(int(child)))
    assert not Path(scratch).exists()
    assert "[fails] not text: \N{REPLACEMENT CHARACTER}" in log


@pytest.mark.parametrize(("count", "processes"), [(1, 1), (3, 1), (13, 2), (13, 16)])
def test_a_stage_whose_groups_all_hang_ends_within_eight_minutes(tmp_path, monkeypatch, count, processes):
    """Each thread has a made-up clock, on which a group takes its whole limit and then every wait that ends it."""
    clocks, limits = {}, []

    def hang(_runner, _group, deadline, _scratch):
        limits.append(deadline - Clock.monotonic())
        clocks[threading.get_ident()] = deadline + 3 * 4
        return "timed out"

    def start_queue(runner, groups, deadline):
        clocks[threading.get_ident()] = 0
        outcomes = run_queue(runner, groups, deadline)
        ends.append(Clock.monotonic())
        return outcomes

    class Clock:
        monotonic = staticmethod(lambda: clocks[threading.get_ident()])

    run_queue, ends = StageRunner._run_queue, []
    monkeypatch.setattr("stage_runner.time", Clock)
    monkeypatch.setattr(StageRunner, "_run_group", hang)
    monkeypatch.setattr(StageRunner, "_run_queue", start_queue)
    groups = [Group(str(index), []) for index in range(count)]
    outcomes = StageRunner(tmp_path, {}, grace_seconds=4).run(groups, gpu_check.STAGE_SECONDS, processes)
    assert len(outcomes) == count and min(limits) > 50 and max(ends) < 470


def test_groups_run_side_by_side_when_asked(tmp_path):
    wait_for = "cd {}; touch {}; until test -e {}; do sleep 0.05; done"
    groups = [shell("a", wait_for.format(tmp_path, "a", "b")), shell("b", wait_for.format(tmp_path, "b", "a"))]
    outcomes = StageRunner(tmp_path, os.environ).run(groups, time.monotonic() + 60, processes=2)
    assert outcomes == {"a": "passed", "b": "passed"}


def test_the_stages_hold_every_gpu_group_and_the_720p_test():
    benchmarks = [name for stage, names in gpu_check.STAGES.items() if stage != "tests" for name in names]
    assert sorted(benchmarks) == sorted(run.GPU_GROUPS)
    assert {"tests/engine/test_720p.py", "tests/kernels/test_norms.py"} <= set(gpu_check.STAGES["tests"])


def make_gpu_check(results, *variables):
    command = ["make", "gpu-check", f"GPU_PYTHON={sys.executable}", "GPU_KIT=", f"GPU_RESULTS={results}", *variables]
    environment = os.environ | {"MAKEFLAGS": "", "ARGS": "", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.long
def test_make_runs_the_groups_that_are_named_and_writes_two_files(tmp_path):
    result = make_gpu_check(tmp_path, "GPU_STAGES=tests/engine/test_720p.py gpu-profile-lingbot", "ARGS=--toy")
    assert result.returncode == 0, result.stdout + result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["check.log", "results.jsonl"]
    results = read_results(tmp_path)
    assert [each["outcome"] for each in results if "outcome" in each] == ["passed", "passed"]
    assert any("kernel" in each for each in results) and "4 passed" in (tmp_path / "check.log").read_text()


@pytest.mark.long
def test_with_no_gpu_the_check_fails_rather_than_pass_on_the_cpu(tmp_path):
    result = make_gpu_check(tmp_path, "GPU_STAGES=tests")
    assert result.returncode != 0 and "torch sees no GPU" in result.stderr
    assert [each["group"] for each in read_results(tmp_path)] == ["find-gpu"]


def test_one_failure_fails_the_check_and_the_next_stage_still_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "make_group", lambda name, *_: shell(name, f"test {name} != gpu-profile-wan"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "profile", "ranks", "--toy", "--results", str(tmp_path)])
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main()
    assert [each["outcome"] for each in read_results(tmp_path)] == ["failed", "passed", "passed"]


def with_dependencies(names):
    found, pending = set(), list(names)
    while pending:
        if (name := canonicalize_name(pending.pop())) not in found:
            found.add(name)
            needs = map(Requirement, requires(name) or [])
            pending += [need.name for need in needs if need.marker is None or need.marker.evaluate({"extra": ""})]
    return found


def test_the_kit_has_every_package_that_generating_imports_and_all_that_those_need():
    available = with_dependencies(["torch", "triton", "transformers", "pytest"]) | set(gpu_kit.PACKAGES)
    assert with_dependencies(gpu_kit.PACKAGES) <= available

    imported = set()
    for path in (*ROOT.glob("engine/**/*.py"), *ROOT.glob("kernels/**/*.py")):
        for node in [] if {"training", "analysis"} & set(path.parts) else ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    distributions = packages_distributions()
    others = imported - sys.stdlib_module_names - {"splitreel", "splitreel_kernels"}
    assert "pydantic" in others
    assert {canonicalize_name(distributions[module][0]) for module in others} <= available


def write_wheel(folder, tag):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(path := folder / f"sample-1.0-{tag}.whl", "w") as wheel:
        wheel.writestr("sample.py", f"TAG = {tag!r}")
        wheel.writestr("sample-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n")
        wheel.writestr("sample-1.0.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
    return path


@pytest.mark.long
def test_the_kit_is_for_the_machine_that_is_named_and_is_kept_if_a_new_one_is_too_large(tmp_path, monkeypatch):
    kit, index = tmp_path / "kit", tmp_path / "index"
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    write_wheel(kit, "py3-none-any")
    intel = write_wheel(index, "cp312-cp312-manylinux2014_x86_64")
    arm = write_wheel(index, "cp313-cp313-manylinux_2_27_aarch64")

    assert gpu_kit.gather(kit, "3.13", "aarch64", ["sample"]) == arm.stat().st_size
    with pytest.raises(gpu_kit.KitError, match=f"the wheels take {intel.stat().st_size} bytes"):
        gpu_kit.gather(kit, "3.12", "x86_64", ["sample"], max_bytes=100)
    assert [path.name for path in kit.iterdir()] == [arm.name]


def test_a_kit_is_unpacked_unless_it_is_missing_or_for_another_python(tmp_path):
    with pytest.raises(gpu_kit.KitError, match="run `make gpu-kit`"):
        gpu_kit.unpack(tmp_path / "kit", tmp_path / "packages")
    write_wheel(tmp_path / "kit", "py3-none-any")
    gpu_kit.unpack(tmp_path / "kit", tmp_path / "packages")
    assert (tmp_path / "packages/sample.py").read_text() == "TAG = 'py3-none-any'"
    write_wheel(tmp_path / "kit", "cp39-cp39-manylinux2014_x86_64")
    with pytest.raises(gpu_kit.KitError, match=r"cp39.*does not suit this Python"):
        gpu_kit.unpack(tmp_path / "kit", tmp_path / "packages")
