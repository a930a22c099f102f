import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from server import LONG_DENOISE, QUICK, Server, until


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status = hook.status
            hook.calls.append((status, self.path, self.rfile.read(int(self.headers["content-length"])), self.headers))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hook:
        hook.status, hook.calls = 307, []
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        yield hook
        hook.shutdown()


@pytest.mark.parametrize("secret", ["whsec_" + base64.b64encode(b"k" * 24).decode(), "any text"])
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
