import asyncio
import re
import time

import httpx
import pytest

from server import PROMPT, QUICK, Server, until
from splitreel_server.api.sessions import COOKIE_SECONDS, Sessions
from splitreel_server.storage.folder import DataFolder
from splitreel_server.storage.storage import Storage


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "keys").write_text("# rotated monthly\n\nfiled \n", "utf-8-sig", newline="\r\n")
    options = ["--api-key-file", folder / "keys", "--metrics-port", 0, "--cors-origins", "HTTPS://App.example:443/"]
    with Server(folder, *options, key="first", environment={"SPLITREEL_API_KEY": "first,second"}) as server:
        yield server


def status(server, path="/v1/videos", method="GET", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx.request(method, server.url + path, headers=headers, trust_env=False).status_code


def test_a_key_guards_every_route_but_the_probes_and_the_page(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    routes += [("GET", path) for path in ("/", "/static/index.html", "/docs", "/openapi.json", "/v1/videos?key=first")]
    opened = {path for method, path in routes if status(guarded, path, method) != 401}
    assert opened == {"/health", "/ready", "/", "/static/index.html"}
    for value, expected in [("Bearer second", 200), ("bearer  filed", 200), ("Bearer firs", 401), ("Basic first", 401)]:
        assert status(guarded, authorization=value) == expected
    assert status(guarded, authorization="Bearer é".encode()) == 401


def test_the_metrics_port_has_the_same_limits_on_a_connection(guarded):
    port = re.findall(r"metrics on port (\d+)", guarded.log_path.read_text())[-1]
    headers = {"a": "a" * 40_000, "b": "b" * 40_000}
    assert httpx.get(f"http://127.0.0.1:{port}/metrics", headers=headers, trust_env=False).status_code == 431


def test_the_metrics_port_needs_no_key(guarded):
    (port,) = re.findall(r"metrics on port (\d+)", guarded.log_path.read_text())
    assert "splitreel_jobs{" in httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text


def test_a_cookie_stands_for_its_key_until_that_is_rotated(guarded):
    answer = httpx.post(f"{guarded.url}/session", headers={"Authorization": "Bearer filed"}, trust_env=False)
    cookie, *attributes = answer.headers["set-cookie"].split("; ")
    assert {"HttpOnly", "SameSite=strict"} <= set(attributes) and "filed" not in cookie
    assert status(guarded, cookie=cookie) == 200
    assert status(guarded, cookie=cookie[:-1]) == status(guarded, "/session", "POST", cookie=cookie) == 401

    guarded.log_path.with_name("keys").write_text("rotated\n")
    until(lambda: status(guarded, authorization="Bearer rotated") == 200)
    assert status(guarded, cookie=cookie) == status(guarded, authorization="Bearer filed") == 401


def test_a_cookie_expires(tmp_path, monkeypatch):
    sessions = Sessions(Storage(DataFolder(tmp_path, 0)))
    token, later = asyncio.run(sessions.open("digest")), time.time() + COOKIE_SECONDS + 1
    assert sessions.digest_of_key(token) == "digest"
    monkeypatch.setattr(time, "time", lambda: later)
    assert sessions.digest_of_key(token) is None


def test_signing_out_ends_every_copy_of_that_cookie_and_no_other_session(guarded, tmp_path):
    def sign_in(client, server):
        answer = client.post(f"{server.url}/session", headers={"Authorization": "Bearer first"})
        return answer.headers["set-cookie"].partition(";")[0]

    with Server(tmp_path, "--api-key", "first").start(ready=False) as server, httpx.Client(trust_env=False) as browser:
        kept = sign_in(httpx.Client(trust_env=False), server)
        sign_in(browser, guarded)
        copied = sign_in(browser, server)
        assert [browser.get(f"{each.url}/v1/videos").status_code for each in (server, guarded)] == [200, 200]
        browser.delete(f"{server.url}/session")
        assert [browser.get(f"{each.url}/v1/videos").status_code for each in (server, guarded)] == [401, 200]
        assert status(server, cookie=copied) == status(guarded, cookie=kept) == 401
        server.kill()
        server.start(ready=False)
        assert (status(server, cookie=copied), status(server, cookie=kept)) == (401, 200)


def test_only_a_named_origin_may_use_the_api(guarded):
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in [("https://app.example", True), ("https://other.example", False)]:
        asked = httpx.options(f"{guarded.url}/v1/videos", headers=preflight | {"Origin": origin}, trust_env=False)
        headers = {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
        made = guarded.http.post("/v1/videos", json={"prompt": PROMPT} | QUICK, headers=headers)
        assert made.status_code == (200 if allowed else 403)
        for answer in (asked, made):
            assert answer.headers.get("access-control-allow-origin") == (origin if allowed else None)


def test_with_no_key_other_pages_and_other_names_are_refused(demo):
    for headers in [
        {"origin": "http://other.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1", "sec_fetch_site": "same-site"},
        {"sec_fetch_site": "cross-site", "sec_fetch_dest": "video"},
        {"host": "rebound.example", "sec_fetch_site": "same-origin"},
        {"host": "localhost.rebound.example"},
    ]:
        assert status(demo, **headers) == status(demo, method="POST", **headers) == 403, headers
    link = {"sec_fetch_site": "cross-site", "sec_fetch_dest": "document"}
    assert (status(demo, **link), status(demo, method="POST", **link)) == (200, 403)
    for headers in [{"origin": demo.url}, {"host": "LocalHost:9"}, {"host": "[::1]:8000"}, {"host": "[::1]"}]:
        assert status(demo, **headers) == 200, headers
    assert demo.data.stat().st_mode & 0o077 == 0
