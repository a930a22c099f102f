"""Reading a request to make a video: JSON, multipart or form, in our fields or OpenAI's."""

import hashlib
import json
import re
from typing import Annotated, Any

from pydantic import Field, ValidationError
from starlette.requests import Request

from splitreel.errors import RequestError
from splitreel.request import NUMERIC, VideoRequest
from splitreel.schema import describe, unique_keys
from splitreel_server.api.errors import ApiError
from splitreel_server.api.forms import read_multipart, read_urlencoded
from splitreel_server.jobs.model import ServedModel

MAX_BODY_BYTES = 2**20
COMPRESSIONS = ("gzip", "x-gzip", "deflate", "br", "zstd", "compress")
SIZE = re.compile(r"([0-9]{1,6})\s*[xX×*]\s*([0-9]{1,6})")
JSON, MULTIPART, FORM = "application/json", "multipart/form-data", "application/x-www-form-urlencoded"

# These are OpenAI's limits on metadata.
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


class CreateVideo(VideoRequest):
    """A field left out takes the model card's value, which `/v1/models` shows."""

    model: Annotated[str, Field(max_length=1000)] | None = None
    size: str | None = Field(None, description="Width x height, such as 832x480. The demo model draws only at 64x64.")
    seconds: Annotated[float, Field(gt=0, le=3600), NUMERIC] | None = Field(
        None, description="Becomes the nearest frame count that the model can make."
    )
    n: Annotated[int, Field(ge=1, le=1), NUMERIC] | None = None
    user: Annotated[str, Field(max_length=1000)] | None = Field(
        None, description="Your own id for the end user. It is kept on the job."
    )
    metadata: Metadata | None = Field(None, description="Up to 16 pairs of strings, which are kept on the job.")

    @property
    def digest(self) -> str:
        """Leaves unset fields out, so that it stays the same when a release adds one."""
        return hashlib.sha256(json.dumps(self.model_dump(exclude_none=True), sort_keys=True).encode()).hexdigest()

    def request(self, model: ServedModel) -> VideoRequest:
        if self.model not in (None, *model.names):
            raise RequestError(f"this server has no model {self.model!r}: it serves {model.names[0]!r}", "model")
        fields = self.model_dump(include=set(VideoRequest.model_fields))

        def settle(name: str, value: int, source: str) -> None:
            if fields[name] not in (None, value):
                raise RequestError(f"{source} means {name} {value}, which contradicts {name} {fields[name]}", source)
            fields[name] = value

        if self.size is not None:
            if not (size := SIZE.fullmatch(self.size.strip())):
                raise RequestError("size must be a width and a height, such as 832x480", "size")
            for name, digits in zip(("width", "height"), size.groups(), strict=True):
                settle(name, int(digits), "size")
        if self.seconds is not None:
            fps = self.fps or model.card.defaults.fps or 1
            settle("num_frames", model.card.nearest_frame_count(self.seconds * fps), "seconds")
        request: VideoRequest = _validate(VideoRequest, fields)
        return request


def _validate(kind: type[VideoRequest], fields: dict[str, Any]) -> Any:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        field = "".join(map(str, error.errors()[0]["loc"][:1]))
        raise RequestError(describe(error), ascii(field)[1:-1][:80] or None) from error


async def _body(request: Request) -> bytes:
    refusal = ApiError(413, "body_too_large", f"a body may have {MAX_BODY_BYTES} bytes, and no input_reference")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise refusal
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise refusal
    return bytes(body)


async def _fields(request: Request, kind: str) -> Any:
    body = await _body(request)
    if kind == JSON:
        return json.loads(body, object_pairs_hook=unique_keys)
    read_form = read_multipart if kind == MULTIPART else read_urlencoded
    return read_form(body, request.headers["content-type"])


async def read_body(request: Request) -> CreateVideo:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind not in (JSON, MULTIPART, FORM):
        raise RequestError(f"Content-Type must be {JSON}, {MULTIPART} or {FORM}")
    if request.headers.get("content-encoding", "").lower() in COMPRESSIONS:
        raise RequestError("the body must not be compressed: send it with no Content-Encoding")
    try:
        fields = await _fields(request, kind)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid {kind}: {error}") from error
    if not isinstance(fields, dict):
        raise RequestError("the body must be an object of fields")
    if fields.pop("input_reference", None) is not None:
        raise RequestError("input_reference is refused: this server makes video from text only", "input_reference")
    body: CreateVideo = _validate(CreateVideo, fields)
    return body


EXAMPLES = {
    "prompt": {"summary": "A prompt alone", "value": {"prompt": "a red circle moving left"}},
    "settings": {"summary": "With settings", "value": {"prompt": "a blue square moving up", "seconds": 2, "seed": 7}},
}
SCHEMA = CreateVideo.model_json_schema()
# The OpenAPI page fills a form's every box with an invented value, unless each has an example.
BOXES = {name: field | {"example": ""} for name, field in SCHEMA["properties"].items()}
BOXES["prompt"]["example"], BOXES["truncate_prompt"]["example"] = "a red circle moving left", False
FORM_CONTENT = {"schema": SCHEMA | {"properties": BOXES}}
CONTENT = {JSON: {"schema": SCHEMA, "examples": EXAMPLES}, MULTIPART: FORM_CONTENT, FORM: FORM_CONTENT}
OPENAPI = {"requestBody": {"required": True, "content": CONTENT}}
