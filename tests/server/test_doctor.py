import dataclasses
import re

import pytest

from splitreel.options import EngineOptions
from splitreel_server.commands.doctor import model, report


def findings(capsys, tmp_path, **options):
    passed = report.run_checks(EngineOptions(**options), tmp_path / "new/data", with_model="model" in options)
    return passed, {line[8:23].strip(): (line[:8].strip(), line[23:]) for line in capsys.readouterr().out.splitlines()}


def test_a_good_machine_passes_and_a_model_is_run_beside_diffusers(checkpoint, capsys, tmp_path):
    passed, found = findings(capsys, tmp_path, model=checkpoint("a14b"), devices="cpu")
    assert passed and len(found) == 11 and not list(tmp_path.iterdir())
    assert 0 < float(re.search(r"those of diffusers by ([^,]+)", found["model"][1])[1]) < 1e-5


def test_each_fault_is_named_and_the_other_checks_still_run(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", "/bin/false")
    (tmp_path / "new").write_text("a file")
    passed, found = findings(capsys, tmp_path, devices="cuda:63")
    assert not passed and "no device cuda:63" in found["devices"][1] and "another --data-dir" in found["disk"][1]
    assert [found[name][0] for name in ("ffmpeg", "disk", "host memory")] == ["failed", "failed", "ok"]


@pytest.mark.parametrize(("name", "verdict"), [("dense", "failed"), ("lingbot", "ok")])
def test_an_engine_that_is_wrong_fails_where_there_is_something_to_compare_with(checkpoint, monkeypatch, name, verdict):
    generate = model.Engine.generate
    monkeypatch.setattr(
        model.Engine, "generate", lambda *a: dataclasses.replace(v := generate(*a), latents=1.01 * v.latents)
    )
    assert model.compare(EngineOptions(model=checkpoint(name), devices="cpu")).verdict == verdict
