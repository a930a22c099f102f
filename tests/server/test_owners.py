"""What each key can see, on a server that has taken over the data folder of release 0.1.0."""

import re

import httpx
import pytest

from data_folders import OLD_FOLDER, copy_old_folder
from server import PROMPT, QUICK, Server, until

KEYS = "acme-1 owner=acme\nacme-2 owner=acme  # rotated\nbeta owner=beta\nplain\nother\nroot admin=true\n"
OLD_PROMPTS = [PROMPT, "a blue square moving up", PROMPT, "a red fox", "a green triangle moving down"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("owners")
    (folder / "keys").write_text(KEYS)
    options = ["--api-key-file", folder / "keys", "--served-model-name", "maker/video-1.5"]
    with copy_old_folder(Server(folder, *options, key="root")) as server:
        yield server


def call(server, key, method, path="", headers=None, **content):
    headers = {"Authorization": f"Bearer {key}"} | (headers or {})
    return server.http.request(method, f"/v1/videos{path}", headers=headers, **content)


def create(server, key, headers=None, **fields):
    return call(server, key, "POST", "", headers, json={"prompt": PROMPT} | QUICK | fields).raise_for_status().json()


def listed(server, key, **query):
    return call(server, key, "GET", params={"limit": 100, "order": "asc"} | query).raise_for_status().json()["data"]


def ids(server, key, **query):
    return [job["id"] for job in listed(server, key, **query)]


def old_jobs(server):
    return [job for job in listed(server, "root") if job["owner"] == "default"]


def test_every_job_of_the_last_release_opens_and_finishes(server):
    jobs = [server.await_end(job["id"]) for job in old_jobs(server)]
    assert [job["prompt"] for job in jobs] == OLD_PROMPTS
    assert [job["error"] and job["error"]["code"] for job in jobs] == [None, None, "cancelled", None, None]
    done, half_done = jobs[0]["id"], jobs[1]["id"]
    assert server.video(done) == (OLD_FOLDER / "videos" / done / "video.mp4").read_bytes()
    assert server.video(half_done) == server.video(server.create(**jobs[1]["request"]))
    assert ids(server, "plain", q="FOX") == [jobs[3]["id"]] and jobs[2]["id"] in ids(server, "plain", status="failed")


def test_jobs_from_before_owners_are_seen_by_unnamed_keys_only(server):
    old = {job["id"] for job in old_jobs(server)}
    assert old <= set(ids(server, "plain")) and old <= set(ids(server, "other"))
    assert len(old) == 5 and not old & set(ids(server, "acme-1"))
    body, headers = {"prompt": PROMPT, "seed": 0, "num_frames": 17}, {"Idempotency-Key": "order-1"}
    assert call(server, "plain", "POST", "", headers, json=body).json()["id"] == min(old)
    assert create(server, "beta", headers)["owner"] == "beta"


@pytest.mark.parametrize(("owner", "stranger"), [("acme-1", "beta"), ("acme-1", "plain"), ("plain", "other")])
def test_another_owners_job_does_not_exist_on_any_route(server, owner, stranger):
    job_id = create(server, owner)["id"]
    server.video(job_id)
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [
        (method, path.removeprefix("/v1/videos")) for path in paths if "video_id" in path for method in paths[path]
    ]
    assert len(routes) >= 6
    for method, path in routes:
        theirs, unknown = (call(server, stranger, method, path.format(video_id=id_)) for id_ in (job_id, "video_0"))
        assert (theirs.status_code, theirs.text) == (404, unknown.text), path
    assert job_id not in ids(server, stranger) + ids(server, stranger, status="completed", q="red", model="demo")
    assert job_id in ids(server, owner) and job_id in ids(server, "root")
    assert call(server, "root", "DELETE", f"/{job_id}").json()["deleted"]


def test_an_idempotency_key_belongs_to_its_owner(server):
    headers = {"Idempotency-Key": "shared"}
    jobs = {key: create(server, key, headers) for key in ("acme-1", "acme-2", "plain", "root")}
    assert jobs["acme-1"]["id"] == jobs["acme-2"]["id"] and len({job["id"] for job in jobs.values()}) == 3
    answer = call(server, "beta", "POST", "/sync", headers, json={"prompt": "a blue circle"} | QUICK)
    assert server.job(answer.headers["x-video-id"])["owner"] == "beta"


def test_a_cookie_has_its_keys_owner(server):
    ours, theirs = create(server, "acme-1")["id"], create(server, "beta")["id"]
    with httpx.Client(base_url=server.url, trust_env=False) as browser:
        browser.post("/session", headers={"Authorization": "Bearer acme-2"})
        assert [browser.get(f"/v1/videos/{job_id}").status_code for job_id in (ours, theirs)] == [200, 404]


def test_an_unnamed_key_is_rotated_by_naming_the_owner_from_the_log(server):
    job, path = create(server, "other"), server.log_path.with_name("keys")
    owner = re.search(r"line 5: owner (\S+)", "\n".join(server.log()))[1]
    path.write_bytes(f"{KEYS}new owner={owner} # f\xfcr\nbroken line\n".encode("cp1252"))
    until(lambda: call(server, "new", "GET").status_code == 200)
    assert job["owner"] == owner and ids(server, "new") == ids(server, "other")
    assert call(server, "broken", "GET").status_code == 401 and server.metric("splitreel_key_file_bad_lines") == 1

    path.write_text("every line is broken\n")
    until(lambda: server.http.get("/ready").status_code == 503)
    path.write_text(KEYS)
    server.await_ready()


def test_the_list_filters_by_status_model_and_words(server):
    done = create(server, "beta", prompt="A Yellow triangle", model="maker/video-1.5")["id"]
    server.video(done)
    slow = {"prompt": "a yellow square", "width": 256, "height": 256, "num_frames": 81, "num_inference_steps": 200}
    running, queued, failed = (create(server, "beta", **slow)["id"] for _ in range(3))
    server.http.post(f"/v1/videos/{failed}/cancel")
    server.await_job(running, lambda job: job["stage"])
    for status, job_id in {"Completed": done, "in_progress": running, "queued": queued, "failed": failed}.items():
        assert ids(server, "beta", status=status, q="yellow") == [job_id]
    assert ids(server, "beta", model="maker/video-1.5") == ids(server, "beta", q="TRIANGLE  yellow") == [done]
    assert ids(server, "beta", q="%") == ids(server, "beta", q="y_llow") == ids(server, "beta", model="none") == []
    page = call(server, "beta", "GET", f"?q=square+yellow&status=&limit=1&after={failed}").json()
    assert (page["last_id"], page["has_more"]) == (queued, True)
    for job_id in (queued, running):
        server.http.post(f"/v1/videos/{job_id}/cancel")


@pytest.mark.parametrize(
    ("query", "param"),
    [("state=failed", "state"), ("status=done", "status"), ("status=failed&status=queued", "status")],
)
def test_a_wrong_list_parameter_is_refused_by_name(server, query, param):
    answer = call(server, "beta", "GET", f"?{query}")
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)


def test_a_model_is_found_by_each_of_its_names(server):
    demo, named = server.http.get("/v1/models").json()["data"]
    for path, entry in {"demo": demo, "maker/video-1.5": named, "maker%2Fvideo-1.5": named}.items():
        assert server.http.get(f"/v1/models/{path}").json() == entry
    assert server.http.get("/v1/models/maker").json()["error"]["code"] == "model_not_found"


def test_user_and_metadata_stay_on_the_job(server):
    fields = {"user": "abc", "metadata": {"order": "17", "名前": "狐"}}
    assert fields.items() <= server.await_end(create(server, "beta", **fields)["id"]).items()
