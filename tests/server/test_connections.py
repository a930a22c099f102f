"""The limits on a connection, with the real HTTP server around a small application."""

import asyncio
import contextlib
import socket
import threading

import httpx
import pytest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, StreamingResponse

from splitreel_server.api import connections

LIMIT_SECONDS = 0.5
GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


async def slow_stream():
    yield b"first "
    await asyncio.sleep(2 * LIMIT_SECONDS)
    yield b"last"


async def app(scope, receive, send):
    with contextlib.suppress(ClientDisconnect):
        body = b"" if scope["path"] == "/unread" else await Request(scope, receive).body()
        if scope["path"] == "/slow":
            await asyncio.sleep(2 * LIMIT_SECONDS)
            await StreamingResponse(slow_stream())(scope, receive, send)
        else:
            await PlainTextResponse(f"{len(body)} bytes")(scope, receive, send)


@pytest.fixture(scope="module")
def address():
    server = connections.HttpServer(app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield listener.getsockname()
        server.should_exit = True
        thread.join()


@pytest.fixture
def short_limits(monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", LIMIT_SECONDS)
    monkeypatch.setattr(connections, "BODY_SECONDS", LIMIT_SECONDS)


def exchange(address, first, drip=b""):
    """Sends `first`, then `drip` again and again, and returns what the server says before it closes the connection."""
    received = b""
    with socket.create_connection(address, timeout=0.05) as client, contextlib.suppress(ConnectionError):
        client.sendall(first)
        for _ in range(200):
            try:
                if not (data := client.recv(2**16)):
                    break
                received += data
            except TimeoutError:
                client.sendall(drip)
        else:
            pytest.fail("the connection stayed open")
    return received


@pytest.mark.parametrize(
    ("first", "filler"),
    [
        (b"GET /", b"a"),
        (POST + b"Cookie: ", b"a"),
        (POST, b"a: b\r\n"),
        (b"", b"\r\n"),
        (GET + POST + b"Cookie: ", b"a"),
        (CHUNKED + b"0\r\nTrailer: ", b"a"),
        (CHUNKED + b"1;extension=", b"a"),
        (b"", GET),
    ],
    ids=["url", "header", "headers", "blank lines", "second request", "trailer", "chunk", "pipelined"],
)
def test_endless_input_that_is_not_a_body_closes_the_connection(address, first, filler):
    with socket.create_connection(address, timeout=5) as client, pytest.raises(ConnectionError):
        client.sendall(first + filler * (2**25 // len(filler)))


def test_large_headers_get_431_and_those_within_the_limit_pass(address):
    with httpx.Client(base_url=f"http://127.0.0.1:{address[1]}", trust_env=False) as client:
        for _ in range(3):
            assert client.post("/", content=b"x" * 2**20, headers={"Cookie": "a" * 65_000}).text == "1048576 bytes"
        refusal = client.get("/", headers={"Cookie": "a" * 75_000})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (431, "headers_too_large")


@pytest.mark.parametrize(
    ("first", "drip", "statuses"),
    [
        (b"", b"", []),
        (POST + b"Cookie: ", b"a", [b"408"]),
        (POST + b"Content-Length: 1000\r\n\r\n", b"a", [b"408"]),
        (CHUNKED, b"1\r\na\r\n", [b"408"]),
        (GET, b"\r\n", [b"200", b"408"]),
        (GET + b"GET /", b"a", [b"200", b"408"]),
        (b"POST /unread HTTP/1.1\r\nContent-Length: 1000\r\n\r\n", b"a", [b"200"]),
    ],
    ids=["silent", "headers", "body", "chunks", "kept alive", "second request", "after the answer"],
)
def test_a_silent_or_dripping_connection_is_closed(address, short_limits, first, drip, statuses):
    replies = exchange(address, first, drip).split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == statuses


def test_a_slow_response_is_not_cut_and_nor_is_the_request_behind_it(address, short_limits):
    received = exchange(address, GET.replace(b"/", b"/slow", 1) + POST + b"Content-Length: 2\r\n\r\nab")
    assert b"last" in received and received.endswith(b"2 bytes")
