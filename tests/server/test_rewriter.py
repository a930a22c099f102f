"""LingBot over HTTP, behind a chat server that misbehaves."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from compare import read_mp4
from server import Server
from shapes import psnr
from splitreel import Engine, VideoRequest
from splitreel.media.mp4 import write_mp4
from synthetic import FIXTURES

MODEL, KEY = FIXTURES / "lingbot/model", "rewriter-secret"
REQUEST = json.loads((FIXTURES / "lingbot/request.json").read_text())
PLAIN = REQUEST | {"prompt": "a kite"}
CAMERA = ("color", "frame_size", "shot_type_angle", "lens_size", "composition", "lighting", "lighting_type")
CAPTION = {
    "comprehensive_description": {"scene_content_description": "风筝 {red}", "camera_movement_description": "Still"},
    "prominent_elements": [],
    "camera_info": dict.fromkeys(CAMERA, "Medium"),
    "world_knowledge": [],
}
GOOD = json.dumps(CAPTION, ensure_ascii=False)
OK = b"HTTP/1.0 200 OK\r\n\r\n"


class Chat(BaseHTTPRequestHandler):
    """Gives the server's `answers` in turn: text, a status, seconds of silence, or a whole reply in bytes."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.path, self.headers["Authorization"], body))
        if isinstance(answer := self.server.answers.pop(0), float):
            time.sleep(answer)
            return
        if isinstance(answer, bytes):
            self.wfile.write(answer)
            return
        self.send_response(answer if isinstance(answer, int) else 200)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}], "echo": KEY}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def chat():
    with ThreadingHTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def lingbot(chat, tmp_path_factory):
    options = ["--prompt-rewriter", f"http://127.0.0.1:{chat.server_port}", "--prompt-rewriter-model", "writer"]
    options += ["--prompt-rewriter-timeout", 2, "--model", MODEL, "--devices", "cpu,cpu"]
    with Server(
        tmp_path_factory.mktemp("server"), *options, environment={"SPLITREEL_PROMPT_REWRITER_KEY": KEY}
    ) as server:
        yield server


@pytest.fixture
def post(chat, lingbot):
    def post(fields, *answers, **headers):
        chat.answers, chat.asked = list(answers), []
        answer = lingbot.http.post("/v1/videos", json=fields, headers=headers)
        assert not chat.answers and KEY not in answer.text + lingbot.log_path.read_text()
        return answer

    return post


def test_a_json_prompt_gives_the_references_video_on_two_ranks_with_no_rewriting(lingbot, post, tmp_path):
    job = post(REQUEST | {"prompt": json.loads(REQUEST["prompt"])}).json()
    assert job["prompt"] == job["request"]["prompt"] == REQUEST["prompt"]
    write_mp4(tmp_path / "alone.mp4", Engine.load(MODEL, device="cpu").generate(VideoRequest(**REQUEST)).frames, 24)
    assert psnr(read_mp4(lingbot.video(job["id"])), read_mp4((tmp_path / "alone.mp4").read_bytes())) > 40


@pytest.mark.parametrize(
    "answers",
    [
        [GOOD],
        [f"<think>{{hm}}</think>Here it is:\n```json\n{json.dumps(CAPTION, indent=1)}\n```\nEnjoy {{it}}."],
        [429, 503, GOOD],
        [GOOD[:-9], json.dumps({"comprehensive_description": CAPTION["comprehensive_description"]}), GOOD],
    ],
    ids=["plain", "fenced", "busy", "mended"],
)
def test_plain_text_is_rewritten(chat, post, answers):
    job = post(PLAIN, *answers).json()
    assert (job["prompt"], job["request"]["prompt"]) == ("a kite", GOOD)
    path, key, body = chat.asked[-1]
    assert (path, key, body["model"]) == ("/v1/chat/completions", f"Bearer {KEY}", "writer")
    assert "0.4 seconds" in body["messages"][0]["content"] and body["messages"][1] == {
        "role": "user",
        "content": "a kite",
    }
    assert ("camera_info: Field required" in body["messages"][-1]["content"]) == (answers[0] == GOOD[:-9])


@pytest.mark.parametrize(
    ("answers", "cause", "retry"),
    [
        ([3.0], "no prompt within 2 s", True),
        ([429] * 3, "answered 429", True),
        (["no", "{", '{"prominent_elements": 1}'], "gave no valid prompt", True),
        ([401], "answered 401", False),
        ([GOOD.replace("Still", "x" * 50_001)] * 3, "longer than 32000 bytes", True),
        ([GOOD.replace("Still", "🦊" * 20_000)] * 3, "longer than 32000 bytes", True),
        ([GOOD.replace("Still", "\\ud800"), '{"a":' * 5000, None], "gave no valid prompt", True),
        ([429, 429, b"HTTP/1.0 429 Busy\r\nRetry-After: " + b"9" * 400 + b"\r\n\r\n"], "answered 429", True),
        ([b"HTTP/1.0 503 Busy\r\nRetry-After: 3600\r\n\r\n"], "answered 503", True),
        ([b"HTTP/1.0 302 Found\r\nLocation: localhost:1/login\r\n\r\n"], "answered 302", False),
        ([429, 429, b"not HTTP\r\n\r\n"], "could not be reached", True),
        ([429, 429, b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\nplain"], "could not be reached", True),
        ([OK + b"<html>\xff"], "not answer with a chat completion", False),
        ([OK + b'{"choices": []}'], "not answer with a chat completion", False),
    ],
    ids=range(14),
)
def test_a_rewriter_that_fails_makes_no_job(lingbot, post, answers, cause, retry):
    before = lingbot.http.get("/v1/videos").json()["first_id"]
    answer = post(PLAIN, *answers)
    assert (answer.status_code, answer.json()["error"]["code"]) == (502, "rewriter_failed") and cause in answer.text
    assert ("retry-after" in answer.headers) == retry and lingbot.http.get("/v1/videos").json()["first_id"] == before


def test_a_job_is_rewritten_once_and_never_if_it_is_wrong(lingbot, post):
    assert post(PLAIN | {"num_frames": 8}).status_code == 400
    job = post(PLAIN, GOOD, **{"Idempotency-Key": "kite"}).json()
    assert post(PLAIN, **{"Idempotency-Key": "kite"}).json()["id"] == job["id"]
    lingbot.kill()
    stored = lingbot.start(ready=False).job(job["id"])
    assert (stored["prompt"], stored["request"]["prompt"]) == ("a kite", GOOD)
