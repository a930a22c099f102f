"""Defines the command line. Its options are made from the fields of the settings, so each is defined once."""

import inspect
import os
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_args, get_origin

import typer
from pydantic import BaseModel, ValidationError

from splitreel.errors import GenerationError, SplitreelError
from splitreel.options import EngineOptions
from splitreel.request import VideoRequest, VideoSettings
from splitreel.schema import describe
from splitreel.training.options import TrainOptions, UpcycleOptions
from splitreel_server.settings import RewriterSettings, ServeSettings

Command = Callable[..., None]
app = typer.Typer(
    help="Sparse video diffusion.", rich_markup_mode=None, add_completion=False, pretty_exceptions_enable=False
)


def with_options(*models: type[BaseModel], only: Collection[str] = ()) -> Callable[[Command], Command]:
    """Puts an option for each field in place of a command's `**options`. Values stay text, for pydantic to read."""

    def option(name: str, model: type[BaseModel]) -> inspect.Parameter:
        field = model.model_fields[name]
        default = None if field.is_required() else field.default
        kind: Any = str
        if get_origin(field.annotation) is tuple:
            kind, default = list[str], ",".join(field.default) or None
        elif bool in (field.annotation, *get_args(field.annotation)):
            kind, default = bool, None
        described = typer.Option(
            help=field.description,
            metavar=None if kind is bool else "VALUE",
            show_default=False if default is None else str(default),
        )
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, described]
        )

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = [option(name, model) for model in models for name in model.model_fields if name in only or not only]
        command.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return command

    return decorate


def given(model: type[BaseModel], options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in model.model_fields and value not in (None, [])}


def with_environment(model: type[BaseModel], options: dict[str, Any]) -> dict[str, Any]:
    environment = {name: os.environ.get(f"SPLITREEL_{name.upper()}") for name in model.model_fields}
    # An empty variable counts as unset, except for a key: that would leave the server open.
    environment = {name: value for name, value in environment.items() if value or name == "api_key"}
    return given(model, environment) | given(model, options)


@app.command()
@with_options(VideoSettings, EngineOptions, RewriterSettings)
def generate(
    prompt: str,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The MP4 to write.")] = Path("out.mp4"),
    save_latents: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the latents here.")] = None,
    **options: Any,
) -> None:
    """Make one video. A setting left out takes the model card's value."""
    from splitreel_server.commands.generate import generate

    request = VideoRequest(prompt=prompt, **given(VideoSettings, options))
    output, save_latents = output.expanduser(), save_latents and save_latents.expanduser()
    # Without the flag, the environment is not read, so a server's variables never send this prompt elsewhere.
    rewriting = with_environment(RewriterSettings, options) if options["prompt_rewriter"] else {}
    generate(
        EngineOptions(**given(EngineOptions, options)), request, RewriterSettings(**rewriting), output, save_latents
    )


@app.command()
@with_options(ServeSettings)
def serve(**options: Any) -> None:
    """Serve the HTTP API and the web page. Each option is also an environment variable: --port is SPLITREEL_PORT."""
    settings = ServeSettings(**with_environment(ServeSettings, options))

    from splitreel_server.commands.serve import serve

    serve(settings)


@app.command()
@with_options(EngineOptions, only=("model", "revision", "lora"))
def download(**options: Any) -> None:
    """Fetch a model and its LoRAs ahead of time. Like serve, it also reads SPLITREEL_MODEL and the others."""
    asked = {name: value for name, value in with_environment(EngineOptions, options).items() if name in options}
    if "model" not in asked:
        fail("name the model to download: --model owner/name")
    checked = EngineOptions(**asked)

    from splitreel_server.commands.download import download

    download(checked)


@app.command()
@with_options(EngineOptions, VideoSettings)
def plan(
    link_speed: Annotated[float, typer.Option(min=1e-3, max=1e6, help="From the host to the device, in GB/s.")] = 25,
    tflops: Annotated[float, typer.Option(min=1e-3, max=1e6, help="The device's compute rate, in TFLOP/s.")] = 150,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **options: Any,
) -> None:
    """Show what would live where, from the configuration alone. It plans for a GPU unless --devices is cpu."""
    from splitreel_server.commands.plan import show_plan

    request = VideoRequest(prompt="any", **given(VideoSettings, options))
    show_plan(EngineOptions(**given(EngineOptions, options)), request, link_speed, tflops, as_json)


@app.command()
@with_options(UpcycleOptions)
def upcycle(dense: str, out: Path, **options: Any) -> None:
    """Turn the dense Wan checkpoint DENSE into a sparse one, in the new folder OUT."""
    checked = UpcycleOptions(**given(UpcycleOptions, options))

    from splitreel_server.commands.train import upcycle

    upcycle(dense, out.expanduser(), checked)


@app.command()
@with_options(TrainOptions)
def train(
    model: str,
    data: Annotated[Path, typer.Option(help="A folder of clips with captions.")],
    out: Annotated[Path, typer.Option(help="The new checkpoint's folder.")],
    **options: Any,
) -> None:
    """Fine-tune MODEL by flow matching. Run the same command again to resume."""
    checked = TrainOptions(**given(TrainOptions, options))

    from splitreel_server.commands.train import train

    train(model, data.expanduser(), out.expanduser(), checked)


@app.command()
@with_options(VideoSettings, EngineOptions)
def routing(
    prompt: str,
    out: Annotated[Path, typer.Option(help="A new folder for the pictures and numbers.")],
    regions: Annotated[int, typer.Option(min=1, max=64, help="Clusters of the final latents.")] = 4,
    step: Annotated[
        int | None, typer.Option(min=1, help="The step whose choices are drawn. Unset: the middle.")
    ] = None,
    **options: Any,
) -> None:
    """Make one video, and draw what the experts do in it."""
    from splitreel_server.commands.train import routing

    request = VideoRequest(prompt=prompt, **given(VideoSettings, options))
    routing(EngineOptions(**given(EngineOptions, options)), request, out.expanduser(), regions, step)


@app.command()
@with_options(EngineOptions)
def doctor(
    data_dir: Annotated[Path | None, typer.Option(help="Where the server would keep jobs and videos.")] = None,
    **options: Any,
) -> None:
    """Check this machine, and say what to change. With --model, also run a few steps beside diffusers."""
    asked = given(EngineOptions, options)
    checked = EngineOptions(**asked)
    folder = data_dir or os.environ.get("SPLITREEL_DATA_DIR") or ServeSettings.model_fields["data_dir"].default

    from splitreel_server.commands.doctor.report import run_checks

    raise typer.Exit(0 if run_checks(checked, Path(folder).expanduser(), with_model="model" in asked) else 1)


def fail(message: str, status: int = 2) -> NoReturn:
    print("splitreel:", *message.split(), file=sys.stderr)
    sys.exit(status)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that half-written files are removed
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # Large activations would otherwise fragment the GPU's memory.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except typer.TyperException as error:
        fail(getattr(error, "format_message", error.__str__)())
    except ValidationError as error:
        fail(describe(error))
    except GenerationError as error:
        fail(str(error), 1)
    except (SplitreelError, OSError) as error:
        fail(str(error))
