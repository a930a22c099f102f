"""Reads a request to make a video from JSON or a form, in our fields or OpenAI's."""

import hashlib
import json
import re
from typing import Annotated, Any

from pydantic import Field, ValidationError
from starlette.requests import Request

from splitreel.errors import RequestError
from splitreel.request import NUMERIC, VideoRequest
from splitreel.schema import Model, describe, unique_keys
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
    """Asks for a video. A field left out takes the model card's value, which `/v1/models` shows."""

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
        """Hashes the request. Unset fields are left out, so the hash stays the same when a release adds a field."""
        return hashlib.sha256(json.dumps(self.model_dump(exclude_none=True), sort_keys=True).encode()).hexdigest()

    def request(self, model: ServedModel) -> VideoRequest:
        """Translates OpenAI's `size` and `seconds` into the engine's fields."""
        if self.model not in (None, *model.names):
            raise RequestError(f"this server has no model {self.model!r}: it serves {model.names[0]!r}", "model")
        fields = self.model_dump(include=set(VideoRequest.model_fields))

        def set_field(name: str, value: int, source: str) -> None:
            if fields[name] not in (None, value):
                raise RequestError(f"{source} means {name} {value}, which contradicts {name} {fields[name]}", source)
            fields[name] = value

        if self.size is not None:
            if not (size := SIZE.fullmatch(self.size.strip())):
                raise RequestError("size must be a width and a height, such as 832x480", "size")
            for name, digits in zip(("width", "height"), size.groups(), strict=True):
                set_field(name, int(digits), "size")
        if self.seconds is not None:
            fps = self.fps or model.card.defaults.fps or 1
            set_field("num_frames", model.card.nearest_frame_count(self.seconds * fps), "seconds")
        return _validate(VideoRequest, fields)


def _validate(kind: type[Model], fields: dict[str, Any]) -> Model:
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


async def read_body(request: Request) -> CreateVideo:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind not in (JSON, MULTIPART, FORM):
        raise RequestError(f"Content-Type must be {JSON}, {MULTIPART} or {FORM}")
    if request.headers.get("content-encoding", "").lower() in COMPRESSIONS:
        raise RequestError("the body must not be compressed: send it with no Content-Encoding")
    body = await _body(request)
    try:
        if kind == JSON:
            fields = json.loads(body, object_pairs_hook=unique_keys)
        else:
            read_form = read_multipart if kind == MULTIPART else read_urlencoded
            fields = read_form(body, request.headers["content-type"])
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid {kind}: {error}") from error
    if not isinstance(fields, dict):
        raise RequestError("the body must be an object of fields")
    if fields.pop("input_reference", None) is not None:
        raise RequestError("input_reference is refused: this server makes video from text only", "input_reference")
    return _validate(CreateVideo, fields)


EXAMPLES = {
    "prompt": {"summary": "A prompt alone", "value": {"prompt": "a red circle moving left"}},
    "settings": {"summary": "With settings", "value": {"prompt": "a blue square moving up", "seconds": 2, "seed": 7}},
}
SCHEMA = CreateVideo.model_json_schema()
# The OpenAPI page fills a form's every box with an invented value, unless each has an example.
FORM_FIELDS = {name: field | {"example": ""} for name, field in SCHEMA["properties"].items()}
FORM_FIELDS["prompt"]["example"], FORM_FIELDS["truncate_prompt"]["example"] = "a red circle moving left", False
FORM_CONTENT = {"schema": SCHEMA | {"properties": FORM_FIELDS}}
CONTENT = {JSON: {"schema": SCHEMA, "examples": EXAMPLES}, MULTIPART: FORM_CONTENT, FORM: FORM_CONTENT}
OPENAPI = {"requestBody": {"required": True, "content": CONTENT}}
