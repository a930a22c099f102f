import base64
import json
import sqlite3
import threading
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest
from standardwebhooks import Webhook

from server import LONG_DENOISE, QUICK, Server, until
from splitreel_server.jobs.outbound import retry_after
from splitreel_server.jobs.webhooks import retry_pause

SECRET = "whsec_" + base64.b64encode(b"k" * 32).decode()
ODD_REPLIES = [
    b"HTTP/1.0 302 Found\r\nLocation: localhost:1/login\r\n\r\n",
    b"HTTP/1.0 301 Moved\r\nLocation: http://[\xff\r\n\r\n",
    b"HTTP/1.0 500 Error\r\nSet-Cookie: a=\xff\xfe\r\n\r\n",
    b"HTTP/1.0 503 Busy\r\nRetry-After: " + b"9" * 400 + b"\r\n\r\n",
    b"HTTP/1.0 999 What\r\n\r\n",
    b"\0not HTTP\r\n\r\n",
    b"",
]


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status = hook.status
            hook.calls.append((status, self.path, self.rfile.read(int(self.headers["content-length"])), self.headers))
            if hook.replies:
                self.wfile.write(hook.replies.pop())
                return
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hook:
        hook.status, hook.calls, hook.replies = 307, [], []
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        yield hook
        hook.shutdown()


@pytest.mark.parametrize("secret", [SECRET, "any text"])
def test_webhooks_are_signed_and_retried_across_a_restart(tmp_path, receiver, secret):
    url = f"http://127.0.0.1:{receiver.server_port}/hook?token=hidden"
    with Server(tmp_path, "--webhook-url", url, "--webhook-secret", secret) as server:
        completed, cancelled = server.create(**QUICK), server.create(**LONG_DENOISE)
        server.http.post(f"/v1/videos/{cancelled}/cancel")
        until(lambda: len(receiver.calls) >= 3)
        server.kill()
        receiver.status = 204
        server.start(ready=False)
        until(
            lambda: "delivered" in server.http.get("/metrics").text and server.metric("splitreel_webhooks_total") >= 2
        )

    client = openai.OpenAI(api_key="unused", webhook_secret=secret)
    events = [(status, client.webhooks.unwrap(body, dict(headers))) for status, _, body, headers in receiver.calls]
    taken = sorted((event.type, event.data.id) for status, event in events if status == 204)
    assert taken == [("video.completed", completed), ("video.failed", cancelled)]
    assert len({event.id for _, event in events}) == 2
    assert {path for _, path, _, _ in receiver.calls} == {"/hook?token=hidden"}
    assert "hidden" not in server.log_path.read_text()

    verifier = Webhook(secret if secret == SECRET else secret.encode())
    for _, _, body, headers in receiver.calls:
        assert verifier.verify(body, dict(headers))["data"]["owner"] == "default"


@pytest.mark.long
def test_odd_replies_are_failed_deliveries_and_retry_after_and_410_are_heeded(tmp_path, receiver):
    def end_a_job():
        job_id = server.create(**LONG_DENOISE)
        server.http.post(f"/v1/videos/{job_id}/cancel").raise_for_status()
        return job_id

    def stored(job_id):
        with closing(sqlite3.connect(server.data / "jobs.sqlite3")) as database:
            return database.execute("SELECT webhook_tries, webhook_due FROM jobs WHERE id = ?", [job_id]).fetchone()

    def announced():
        return [json.loads(body)["data"]["id"] for _, _, body, _ in receiver.calls]

    options = ["--webhook-url", f"http://127.0.0.1:{receiver.server_port}", "--webhook-secret", SECRET]
    receiver.status, receiver.replies = 204, list(ODD_REPLIES)
    with Server(tmp_path, *options).start(ready=False) as server:
        ids = [end_a_job() for _ in ODD_REPLIES]
        until(lambda: all(stored(job_id)[1] is None for job_id in ids))
        assert sum(stored(job_id)[0] for job_id in ids) == 2 * len(ODD_REPLIES)
        assert "not taken (status 302)" in server.log_path.read_text()

        receiver.replies = [b"HTTP/1.0 503 Busy\r\nRetry-After: 4000\r\n\r\n"]
        before, postponed = time.time(), end_a_job()
        until(lambda: stored(postponed)[0] == 1)
        assert before + 4000 <= stored(postponed)[1] <= time.time() + 5000

        receiver.replies = [b"HTTP/1.0 410 Gone\r\n\r\n"]
        refused = end_a_job()
        until(lambda: stored(refused) == (1, None))
        held = end_a_job()
        time.sleep(1)  # long enough for a sender that is not disabled to send it
        assert held not in announced() and "410 Gone" in server.log_path.read_text()
        server.kill()
        server.start(ready=False)
        until(lambda: held in announced())
        assert announced().count(refused) == announced().count(postponed) == 1


@pytest.mark.parametrize(
    ("tries", "asked_for", "shortest"), [(0, None, 1), (3, 0, 8), (3, 90, 90), (2000, None, 600), (2000, 900, 900)]
)
def test_pauses_double_and_have_jitter(tries, asked_for, shortest):
    pauses = {retry_pause(tries, asked_for) for _ in range(20)}
    assert len(pauses) == 20 and shortest <= min(pauses) and max(pauses) <= 1.25 * shortest


def test_retry_after_is_a_number_or_a_date():
    def read(value):
        return retry_after(httpx.Response(503, headers=[(b"Retry-After", value.encode())]))

    assert read(format_datetime(datetime.now(UTC) + timedelta(hours=2), usegmt=True)) == pytest.approx(7200, abs=600)
    assert [read(value) for value in ("120", "1.5", "Sun Nov  6 08:49:37 1994")] == [120, 1.5, 0]
    for value in ("", "soon", "-1", "nan", "²", "9" * 5000, f"1 Jan {'9' * 30} 00:00 GMT", "1 Jan 2030 00:00 +9999"):
        assert read(value) is None
