import io
import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
from PIL import Image

from compare import read_mp4
from server import LONG_DENOISE, PROMPT, QUICK, SPLITREEL, Server
from shapes import describe, psnr
from splitreel import Engine, VideoRequest
from synthetic import recipe, write_sparse

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")


def post(server, **content):
    """The answer to a POST. A job that it makes is cancelled."""
    response = server.http.post("/v1/videos", **content)
    if response.status_code == 200:
        server.http.post(f"/v1/videos/{response.json()['id']}/cancel")
    return response


def test_the_openai_package_gets_a_red_circle_moving_left(demo):
    client = sdk(demo)
    job = client.videos.create_and_poll(prompt=PROMPT, extra_body={"seed": 0})
    assert (job.status, job.progress, job.model, job.size, job.seconds) == ("completed", 100, "demo", "64x64", "5")
    assert job.created_at <= job.completed_at and job.expires_at is None
    frames = read_mp4(client.videos.download_content(job.id).read())
    assert frames.shape == (81, 64, 64, 3) and describe(frames) == PROMPT
    assert psnr(frames, Engine.load(device="cpu").generate(VideoRequest(**job.request)).frames) > 30

    thumbnail, sheet = (
        np.array(Image.open(io.BytesIO(client.videos.download_content(job.id, variant=variant).read())))
        for variant in ("thumbnail", "spritesheet")
    )
    assert psnr(thumbnail, frames[40]) > 32
    assert sheet.shape == (64, 640, 3) and psnr(sheet[:, -64:], frames[80]) > 32


def test_the_openai_package_pages_and_deletes(demo):
    client = sdk(demo)
    made = [client.videos.create(prompt=PROMPT, size="32x32", seconds="1", model="demo").id for _ in range(5)]
    assert client.videos.retrieve(made[0]).request["num_frames"] == 17
    assert [job.id for job in client.videos.list(limit=2)][:5] == made[::-1]
    assert [job.id for job in client.videos.list(limit=2, order="asc", after=made[1])] == made[2:]
    assert [model.id for model in client.models.list()] == ["demo"]
    for job in client.videos.list(limit=2):  # each page's cursor is deleted before the next page is asked for
        assert client.videos.delete(job.id).deleted
    assert demo.http.get("/v1/videos").json()["data"] == [] == demo.files()
    with pytest.raises(openai.NotFoundError):
        client.videos.retrieve(made[0])
    with pytest.raises(openai.BadRequestError, match="input_reference"):
        client.videos.create(prompt=PROMPT, input_reference=("first.png", b"\x89PNG"))


def test_a_sparse_checkpoint_goes_through_the_same_route(checkpoint, tmp_path):
    model = write_sparse(checkpoint("dense"), tmp_path / "sparse", recipe("channel-split", 128, 64, [1, 3]))
    with Server(tmp_path, "--model", model, "--served-model-name", "sora-2") as server:
        job = sdk(server).videos.create_and_poll(prompt=PROMPT, model="sora-2", extra_body={"expert_budget": 0.5})
        frames = read_mp4(server.video(job.id))
        assert len(frames) == 81 and psnr(frames, Engine.load(model).generate(VideoRequest(**job.request)).frames) > 25
        half = 336 * 2 * 20 * 2 / 2  # tokens, branches, steps, layers
        assert server.metric("splitreel_expert_tokens_total", group="spatial") == half
        assert server.metric("splitreel_dropped_choices_total", group="temporal") == half
        assert 0 < server.metric("splitreel_routing_entropy", layer="3", group="temporal") < 1


def test_curl_gets_the_mp4_from_one_call_and_the_file_has_ranges(demo, tmp_path):
    body, header = json.dumps({"prompt": PROMPT} | QUICK), "Content-Type: application/json"
    command = ["curl", "-sf", f"{demo.url}/v1/videos/sync", "-H", header, "-d", body, "-w", "%header{x-video-id}"]
    job_id = subprocess.check_output([*command, "-o", tmp_path / "out.mp4"], text=True)
    data = (tmp_path / "out.mp4").read_bytes()
    assert len(read_mp4(data)) == 5
    part = demo.http.get(f"/v1/videos/{job_id}/content", headers={"Range": "bytes=10-19"})
    assert (part.status_code, part.content, part.headers["content-type"]) == (206, data[10:20], "video/mp4")


@pytest.mark.parametrize("size", ["832x480", "832*480", "832X480", " 832 × 480 "])
def test_every_spelling_of_a_request_is_the_same_request(demo, size):
    fields = {
        "prompt": "A Red circle",
        "user": "red 狐 & 🦊 = a+b",
        "size": size,
        "seconds": "5",
        "seed": str(2**63 - 1),
        "negative_prompt": "",
    }
    fields |= {"n": "1", "sampler": "UniPC", "truncate_prompt": "True", "guidance_scale": "1.5"}
    text = json.dumps(fields, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    answers = [
        post(demo, json=fields | {"width": None, "input_reference": None}),
        post(demo, content=text.encode("utf-8-sig"), headers={"Content-Type": "Application/JSON; charset=utf-8"}),
        post(demo, data=fields | {"fps": ""}),
        post(demo, files={name: (None, value) for name, value in fields.items()}),
    ]
    expected = {"prompt": fields["prompt"], "width": 832, "height": 480, "num_frames": 81, "seed": 2**63 - 1, "fps": 16}
    for answer in answers:
        assert answer.json()["user"] == fields["user"]
        assert expected.items() <= answer.json()["request"].items() == answers[0].json()["request"].items()


def test_a_form_that_curl_did_not_escape_is_still_utf8(demo):
    answer = post(
        demo,
        content="prompt=red&negative_prompt=狐 é".encode(),
        headers={"Content-Type": "application/x-www-form-urlencoded"},
    )
    assert answer.json()["request"]["negative_prompt"] == "狐 é"


def test_seconds_become_the_nearest_frame_count_and_come_back(demo):
    draw = random.Random(0)
    for _ in range(20):
        seconds, fps = round(draw.uniform(0.01, 4), 2), draw.choice([8, 16, 24, 60])
        job = post(demo, json={"prompt": PROMPT, "seconds": seconds, "fps": fps}).json()
        frames = job["request"]["num_frames"]
        assert frames % 4 == 1 and abs(frames - seconds * fps) <= 2
        assert post(demo, json=job["request"] | {"seconds": job["seconds"], "size": job["size"]}).status_code == 200


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"prompt": None}, "prompt", "valid string"),
        ({"prompt": " "}, "prompt", "blank"),
        ({"prompt": "red " * 599}, "prompt", "600 tokens long and the text encoder reads 512"),
        ({"prompt": "r" * 50_001}, "prompt", "50000 characters"),
        ({"num_frames": 80}, "num_frames", "77 or 81"),
        ({"size": "big"}, "size", "832x480"),
        ({"size": "0x0"}, "width", "greater than or equal to 1"),
        ({"size": "4096x4096"}, "width", "limit"),
        ({"size": "64x64", "height": 32}, "size", "contradicts"),
        ({"seconds": 5, "num_frames": 33}, "seconds", "contradicts"),
        ({"seconds": 60}, "num_frames", "limit of 241"),
        ({"model": "sora-2"}, "model", "it serves 'demo'"),
        ({"n": 2}, "n", "less than or equal to 1"),
        ({"steps": 4}, "steps", "unknown field"),
        ({"output_path": "/etc/x"}, "output_path", "unknown field"),
        ({"input_reference": {"image_url": "x"}}, "input_reference", "text only"),
    ],
    ids=range(16),
)
def test_a_wrong_field_is_refused_by_name(demo, fields, param, message):
    answer = post(demo, json={"prompt": PROMPT} | fields)
    error = answer.json()["error"]
    assert (answer.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert message in error["message"]


@pytest.mark.parametrize(
    ("kind", "body", "status", "message"),
    [
        ("application/json", b'{"prompt": ', 400, "not valid application/json"),
        ("application/json", b"[" * 500_000, 400, "not valid application/json"),
        ("application/json", b'["a"]', 400, "an object"),
        ("application/json", b'{"prompt": "\\ud800", "\\ud800": 1}', 400, "unicode"),
        ("application/json", b'{"prompt": "a", "prompt": "b"}', 400, "given twice"),
        ("application/json", b" " * (2**20 + 1), 413, "1048576 bytes"),
        ("application/x-www-form-urlencoded", b'{"prompt": "a"}', 400, "looks like JSON"),
        ("application/x-www-form-urlencoded", b"prompt=%ff", 400, "utf-8"),
        ("multipart/form-data", b"prompt=a", 400, "boundary"),
        ("multipart/form-data; boundary=x", b"prompt=a", 400, "not valid multipart"),
        ("text/plain", b"a fox", 400, "Content-Type"),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_that_cannot_be_read_is_refused(demo, kind, body, status, message, chunked):
    answer = post(demo, content=iter([body]) if chunked else body, headers={"Content-Type": kind})
    assert answer.status_code == status and message in answer.json()["error"]["message"]


def test_errors_have_one_form_and_tell_the_sdk_not_to_retry(demo):
    job_id = demo.create(**LONG_DENOISE)
    paths = {f"/{job_id}/content": 409, f"/{job_id}/content?variant=x": 400, "?limit=0": 400, "?after=x": 400}
    for path, status in (paths | {"/video_0": 404, "/%2E%2E/content": 404, "/a/b/c": 404}).items():
        answer = demo.http.get(f"/v1/videos{path}")
        assert (answer.status_code, answer.headers["x-should-retry"]) == (status, "false")
        assert answer.json()["error"].keys() == {"message", "type", "param", "code"}
    demo.http.delete(f"/v1/videos/{job_id}")


def test_one_idempotency_key_makes_one_job_across_clients_and_restarts(tmp_path):
    def send(_=None, **changes):
        return server.http.post("/v1/videos", json={"prompt": PROMPT} | changes, headers={"Idempotency-Key": "k"})

    with Server(tmp_path).start(ready=False) as server, ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(send, range(20)))
        server.kill()
        server.start("--max-queue", 1, ready=False)
        answers.append(send())
        assert len({(answer.json()["id"], answer.json()["request"]["seed"]) for answer in answers}) == 1
        assert len(server.http.get("/v1/videos").json()["data"]) == 1
        assert send(seed=1).status_code == 409


def test_the_api_process_imports_no_torch_and_logs_no_prompt(demo):
    job_id = demo.create(prompt="a yellow circle", negative_prompt="secret", user="secret")
    demo.video(job_id)
    demo.http.post("/v1/videos", json={"prompt": "a secret circle", "seed": "x"})
    libraries = {Path(region.path).name for region in psutil.Process(demo.process.pid).memory_maps()}
    assert any("pydantic" in name for name in libraries) and not any("torch" in name for name in libraries)
    assert demo.log(job_id) == ["accepted", "started", "completed"]
    assert not [word for word in ("secret", "yellow") if word in demo.log_path.read_text()]


def test_the_metrics_follow_a_job_with_bounded_labels(demo):
    names = ["splitreel_step_seconds_count", "splitreel_queue_seconds_count", "splitreel_stage_seconds_count"]
    before = [demo.metric(name) for name in names] + [demo.metric("splitreel_jobs_finished_total", outcome="completed")]
    demo.video(job_id := demo.create(**QUICK))
    after = [demo.metric(name) for name in names] + [demo.metric("splitreel_jobs_finished_total", outcome="completed")]
    assert np.subtract(after, before).tolist() == [2, 1, 4, 1]
    assert demo.metric("splitreel_workers", state="idle") == demo.metric("splitreel_build_info") == 1
    assert demo.metric("splitreel_device_memory_bytes", device="cpu") > 0 < demo.metric("splitreel_data_free_bytes")
    assert demo.metric("splitreel_http_requests_total", route="/v1/videos/{video_id}", status="200") > 0
    demo.http.request("PROPFIND", f"/no/such/{job_id}")
    assert not {job_id, "PROPFIND"} & set(demo.http.get("/metrics").text.replace("/", '"').split('"'))


def test_the_openapi_examples_work(demo):
    operation = demo.http.get("/openapi.json").json()["paths"]["/v1/videos"]["post"]
    examples = operation["requestBody"]["content"]["application/json"]["examples"].values()
    assert [post(demo, json=example["value"]).status_code for example in examples] == [200, 200]
    assert "://" not in demo.http.get("/docs").text


def test_schemathesis_finds_no_server_error_and_no_response_off_its_schema(tmp_path):
    (tmp_path / "card.json").write_text(
        json.dumps({"defaults": QUICK, "limits": {"max_pixels": 1024, "max_frames": 9}})
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with Server(tmp_path, "--model-card", tmp_path / "card.json") as server:
        command = [SPLITREEL.with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", checks]
        result = subprocess.run([*command, "--seed", "0", "--max-examples", "20"], cwd=tmp_path, capture_output=True)
        assert result.returncode == 0, result.stdout.decode()[-6000:]
        assert server.metric("splitreel_jobs_finished_total", outcome="completed") > 0


def test_a_request_that_cannot_fit_the_budget_is_refused_at_once(checkpoint, tmp_path):
    (tmp_path / "card.json").write_text(json.dumps({"defaults": QUICK}))
    model = ["--model", checkpoint("deep top-k"), "--model-card", tmp_path / "card.json"]
    plan = json.loads(subprocess.check_output([SPLITREEL, "plan", *model, "--devices", "cpu", "--json"]))
    with Server(tmp_path, *model, "--devices", "cpu", "--memory-budget", plan["smallest_budget_bytes"]) as server:
        answer = post(server, json={"prompt": PROMPT, "size": "832x480", "num_frames": 81})
        assert answer.status_code == 400 and "the smallest that can is" in answer.json()["error"]["message"]
        cache = server.await_end(server.create())["stats"]["cache"]
        assert server.metric("splitreel_expert_cache_misses_total") == cache["misses"] > 0
        assert server.metric("splitreel_expert_cache_bytes_total") == cache["bytes_streamed"] > 0


def test_a_blank_box_is_a_field_left_out_even_if_its_name_ends_in_prompt(demo):
    answer = post(demo, data={"prompt": "a red circle", "truncate_prompt": "", "num_frames": "1"})
    assert answer.json()["request"]["truncate_prompt"] is False
