"""Defines and checks the options of `splitreel serve`."""

import base64
import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_data_path
from pydantic import ByteSize, Field, HttpUrl, field_validator, model_validator

from splitreel.options import EngineOptions
from splitreel.schema import Caseless, Frozen

Port = Annotated[int, Field(ge=0, le=65535)]
DEVICE_KINDS = (("auto",), ("cpu",), ("cuda",))  # --devices that name a kind, for any number of workers
API_KEY = re.compile(r"[!-~]+")  # what a header can carry


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class RewriterSettings(Frozen):
    """Holds the prompt rewriter's options, which `generate` also takes."""

    prompt_rewriter: HttpUrl | None = Field(
        None, repr=False, description="An OpenAI-compatible chat server that turns plain text into a JSON prompt."
    )
    prompt_rewriter_model: str | None = Field(None, description="The model to ask there, if it needs naming.")
    prompt_rewriter_key: str | None = Field(
        None, repr=False, pattern=f"^{API_KEY.pattern}$", description="Its API key."
    )
    prompt_rewriter_timeout: float = Field(120, gt=0, le=3600, description="Seconds for a prompt, over all tries.")


class ServeSettings(RewriterSettings, EngineOptions):
    """Holds every option of `splitreel serve`. Each field becomes a flag and an environment variable."""

    host: str = Field("127.0.0.1", description="The address to listen on. Any but loopback needs an API key.")
    port: Port = Field(8000, description="0 picks a free port.")
    metrics_port: Port | None = Field(None, description="Also serve the metrics on this port, with no key.")
    data_dir: Path = Field(user_data_path("splitreel"), description="Where jobs and videos are kept.")
    served_model_name: tuple[str, ...] = Field((), description="Another name that requests may give as `model`.")

    workers: int = Field(1, ge=1, le=512, description="Processes that each hold the model and share the queue.")
    ray: str | None = Field(None, description="Run the workers on the Ray cluster at this address. local starts one.")
    ranks: int = Field(1, ge=1, le=64, description="On Ray, the devices that each worker asks for.")
    max_queue: int = Field(1000, ge=1, le=100_000, description="The most jobs that may wait.")
    save_every: float = Field(30, ge=0, description="Seconds between saves of a running job's state.")
    hang_timeout: float = Field(300, ge=2, description="Seconds without progress after which a worker is restarted.")
    ttl: int | None = Field(None, ge=1, le=2**32, description="Delete a job this many seconds after it ends.")
    min_free: ByteSize | None = Field(
        None, description="Pause below this much free disk. Unset: 1GiB, or a twentieth of a smaller volume."
    )
    on_model_change: Caseless[Literal["refuse", "fail"]] = Field(
        "refuse", description="With unfinished jobs of another model: refuse to start, or fail them."
    )

    api_key: tuple[str, ...] = Field((), repr=False, description="A key that clients must send. Repeatable.")
    api_key_file: Path | None = Field(
        None, description="Keys, one a line, each with an optional owner=NAME. Edits apply within a second."
    )
    cors_origins: tuple[str, ...] = Field((), description="Origins whose pages may use the API. Repeatable.")
    webhook_url: HttpUrl | None = Field(None, repr=False, description="Where to announce jobs that end.")
    webhook_secret: str | None = Field(None, repr=False, description="Signs the webhooks.")

    @field_validator("served_model_name", "api_key", "cors_origins", mode="before")
    @classmethod
    def _split(cls, values: Any) -> Any:
        listed = [values] if isinstance(values, str) else values
        return [part.strip() for value in listed for part in value.split(",") if part.strip()]

    @field_validator("ray")
    @classmethod
    def _read_ray(cls, address: str | None) -> str | None:
        address = (address or "").strip()
        return address.lower() if address.lower() in ("local", "auto") else address or None

    @field_validator("api_key")
    @classmethod
    def _check_keys(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        if not keys or not all(map(API_KEY.fullmatch, keys)):  # The default, no keys, is not validated.
            raise ValueError("a key must not be empty, and must be printable ASCII with no spaces")
        return keys

    @field_validator("cors_origins")
    @classmethod
    def _read_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        """Spells each origin as a browser sends it: in lower case, with no default port or final slash."""
        origins = tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", o.lower().rstrip("/")) for o in origins)
        for origin in origins:
            if not re.fullmatch(r"https?://[^/*\s]+", origin):
                raise ValueError(f"{origin!a} is not an origin such as https://example.com")
        return origins

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not is_loopback(self.host) and not self.needs_key:
            raise ValueError(f"--host {self.host!a} can be reached from other machines, so it needs --api-key")
        if self.ray is None and self.ranks > 1:
            raise ValueError("--ranks is for Ray: on one machine, list the --devices")
        if self.ray is not None and self.devices not in DEVICE_KINDS:
            raise ValueError("Ray picks the devices: give --ranks, and for --devices only cuda or cpu")
        if len(self.devices) % self.workers and self.devices not in DEVICE_KINDS:
            raise ValueError(f"workers take equal shares: {len(self.devices)} --devices for {self.workers} --workers")
        if self.webhook_url is not None and not self.webhook_key:
            raise ValueError("--webhook-url needs --webhook-secret")
        return self

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key) or self.api_key_file is not None

    @property
    def webhook_key(self) -> bytes:
        """Gives the secret as the openai package reads it: base64 after `whsec_`, and otherwise the text itself."""
        secret = self.webhook_secret or ""
        try:
            return base64.b64decode(secret[6:], validate=True) if secret.startswith("whsec_") else secret.encode()
        except ValueError as error:
            raise ValueError("--webhook-secret must be base64 after whsec_") from error

    def worker_devices(self, index: int) -> tuple[str, ...]:
        if self.devices in DEVICE_KINDS:
            return self.devices * self.ranks
        ranks = len(self.devices) // self.workers
        return self.devices[index * ranks : (index + 1) * ranks]
