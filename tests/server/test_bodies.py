"""Request bodies as real clients write them, read in this process."""

import asyncio
import gzip
import json
import random
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx
import httpx2
import openai
import pytest
from starlette.requests import Request

from splitreel import RequestError
from splitreel_server.api.bodies import FORM, JSON, MULTIPART, CreateVideo, read_body
from splitreel_server.api.errors import ApiError
from splitreel_server.jobs.model import ServedModel
from splitreel_server.settings import ServeSettings
from synthetic import DENSE_DEMO

PARTS = f"{MULTIPART}; boundary=x"


@pytest.fixture(scope="module")
def model():
    return ServedModel(ServeSettings(model=str(DENSE_DEMO), devices="cpu"))


def read(body, kind, **headers):
    async def receive():
        return {"type": "http.request", "body": body}

    raw = [(name.encode(), value.encode()) for name, value in {"content-type": kind, **headers}.items()]
    with ThreadPoolExecutor(1) as pool:  # Playwright may be running an event loop on this thread.
        return pool.submit(asyncio.run, read_body(Request({"type": "http", "headers": raw}, receive))).result()


def by_httpx(**content):
    request = httpx.Request("POST", "http://localhost", **content)
    return read(request.read(), request.headers["content-type"])


def by_openai(prompt, **extra_body):
    sent = []

    def keep(request):
        sent.append((request.read(), request.headers["content-type"]))
        return httpx2.Response(200, json={})

    http_client = httpx2.Client(transport=httpx2.MockTransport(keep))
    client = openai.OpenAI(base_url="http://localhost", api_key="unused", http_client=http_client)
    client.videos.create(prompt=prompt, extra_body=extra_body)
    return read(*sent[0])


def part(name, value, headers=b""):
    return b'--x\r\nContent-Disposition: form-data; name="%s"\r\n%s\r\n%s\r\n' % (name, headers, value)


def test_lists_and_objects_arrive_as_the_openai_package_was_given_them():
    prompt = {"scene": {"what": "风筝 & [kite]", "camera": ""}, "facts": ["one", "two", "two"]}
    metadata = {"order": "7", "empty": "", 'a "quoted\\" 键[0]': "line\r\nbreak", "0": "zero"}
    fields = {"timesteps": list(range(1000, 0, -1)), "metadata": metadata, "user": "abc", "truncate_prompt": True}
    assert by_openai(prompt, **fields) == CreateVideo(prompt=prompt, **fields)
    assert by_openai("red", timesteps=[1000]).timesteps == (1000,)


def test_a_list_of_objects_is_refused_because_a_form_loses_its_shape():
    prompt = {"elements": [{"name": "kite"}, {"name": "dog", "pose": "sitting"}]}
    with pytest.raises(RequestError, match="send 'prompt' as JSON text"):
        by_openai(prompt)
    assert json.loads(by_openai(json.dumps(prompt)).prompt) == prompt


@pytest.mark.parametrize("settings", [{}, {"sampler": "euler", "timesteps": [1000, 757.5, 522], "seed": 2**63 - 1}])
def test_a_jobs_request_can_be_posted_back_in_every_encoding(model, settings):
    resolved = model.resolve(CreateVideo(prompt="red 狐 & a+b\r\n", **settings).request(model))
    fields = json.loads(resolved.model_dump_json())
    as_multipart = {"data": fields, "files": {"input_reference": ("", b"")}}  # with a browser's empty file box
    for body in (by_httpx(json=fields), by_httpx(data=fields), by_httpx(**as_multipart), by_openai(**fields)):
        assert model.resolve(body.request(model)) == resolved


def test_a_form_may_have_a_text_file_as_its_prompt_and_json_as_its_metadata():
    body = by_httpx(files={"prompt": ("prompt.txt", "红".encode("utf-8-sig"))}, data={"metadata": '{"a": "b"}'})
    assert (body.prompt, body.metadata) == ("红", {"a": "b"})


def test_a_multipart_body_that_is_cut_anywhere_is_refused():
    body = part(b"prompt", b"red") + part(b"seed", b"12345") + b"--x--"
    assert read(body, PARTS).seed == 12345
    for length in range(len(body)):
        with pytest.raises(RequestError, match="no closing boundary"):
            read(body[:length], PARTS)


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        (PARTS, part(b"prompt", "红色的圆".encode("gbk")), "'prompt' is not UTF-8"),
        (PARTS, part(b"prompt", "一".encode("gbk"), b"Content-Type: text/plain; charset=GBK\r\n"), "not UTF-8"),
        (PARTS, part(b"prompt", "red".encode("utf-16-le")), "not UTF-8"),
        (PARTS, part(b"prompt", "红".encode()[:2]), "not UTF-8"),
        (PARTS, part(b"metadata[\xba\xec]", b"red"), "name is not UTF-8"),
        (PARTS, part(b"prompt", b"cmVk", b"Content-Transfer-Encoding: base64\r\n"), "Content-Transfer-Encoding"),
        (PARTS, part(b"", b"red"), "no name"),
        (PARTS, part(b"input_reference", b"\x89PNG"), "text only"),
        (PARTS, part(b"input_reference[image_url]", b"x"), "text only"),
        (PARTS, part(b"a", b"") * 2001, "more than 2000 fields"),
        (FORM, b"a=&" * 2001, "more than 2000 fields"),
        (FORM, b"prompt=" + quote("红色", encoding="gbk").encode(), "utf-8"),
        (f"{FORM}; charset=gbk", b"prompt=" + quote("一", encoding="gbk").encode(), "not UTF-8"),
        (FORM, b"prompt=a&prompt[b]=c", "given twice"),
        (FORM, b"prompt[b]=c&prompt[]=a", "given twice"),
        (FORM, b"prompt=a&metadata[k]=1&metadata[k]=2", "given twice"),
        (FORM, b"prompt=a&metadata=k", "metadata must be a JSON object"),
        (FORM, b"prompt" + b"[a]" * 100_000 + b"=b", "nested more than 16"),
        (FORM, b"prompt=a" + b"".join(b"&metadata[%d]=b" % key for key in range(17)), "at most 16"),
        (FORM, b"prompt=a&metadata[" + b"k" * 65 + b"]=b", "at most 64"),
        (FORM, b"prompt=a&metadata[k]=" + b"b" * 513, "at most 512"),
        (FORM, b"prompt=a&user=" + b"b" * 1001, "at most 1000"),
        (JSON, '{"prompt": "红色"}'.encode("gbk"), "utf-8"),
    ],
    ids=range(23),
)
def test_a_body_that_would_be_misread_is_refused(kind, body, message):
    with pytest.raises(RequestError, match=message):
        read(body + b"--x--" if kind == PARTS else body, kind)


def test_a_compressed_body_is_refused():
    with pytest.raises(RequestError, match="must not be compressed"):
        read(gzip.compress(b'{"prompt": "red"}'), JSON, **{"content-encoding": "gzip"})


def test_any_value_in_any_field_gives_a_request_or_a_refusal_that_can_be_sent(model):
    texts = ["\ud800", "\0", "", "&#" + "9" * 5000, "9" * 5000, "1e999", "nan", "²", "%", "[", "1x1", "í\xa0€", "\x1b["]
    values = [*texts, *([text] for text in texts), *({text: text} for text in texts), 10**400, -1, 1e-320, 1e308]
    values += [float("nan"), True, None, [], {}, [[1]], json.loads('{"a":' * 400 + "1" + "}" * 400)]
    bodies = [
        (json.dumps({"prompt": "red", name: value}).encode(), JSON)
        for name in [*CreateVideo.model_fields, "\ud800"]
        for value in values
    ]
    draw, whole = random.Random(0), part(b"prompt[a][]", "红".encode()) + part(b"metadata[k]", b"v") + b"--x--"
    for _ in range(300):
        at = draw.randrange(len(whole))
        bodies.append(
            (whole[:at] + draw.choice([b"", b"\xff", b"\r\n", b"[", b"]", b'"', b";"]) + whole[at + 1 :], PARTS)
        )

    accepted = 0
    for body, kind in bodies:
        try:
            fields = read(body, kind)
            resolved = model.resolve(fields.request(model))
        except RequestError as error:
            assert ApiError(400, "invalid_request", str(error), param=error.param).response().body
        else:
            assert fields.digest and fields.model_dump_json() and resolved.model_dump_json()
            accepted += 1
    assert 0 < accepted < len(bodies)
