"""Turns a clip into windows of frames at the model's size and rate, in the colours of BT.709."""

from collections import deque
from collections.abc import Iterator
from io import BufferedReader, RawIOBase
from pathlib import Path
from typing import cast

import numpy as np

from splitreel.media import Frames
from splitreel.media.probe import ClipFacts, ffmpeg_on_clip, probe, unreadable
from splitreel.media.stills import STILL_SUFFIXES, image_kind, read_still
from splitreel.request import ResolvedRequest

REFERENCE_WHITE = 203  # nits; ITU-R BT.2408 puts SDR's white here in an HDR picture
PEAK_NITS = {"arib-std-b67": 1000, "smpte2084": 10_000}  # HLG and PQ
KNEE = 0.6  # Tone mapping keeps light below this share of white as it is, and compresses all that is above.
# Standard definition's primaries and the usual gamma curves are so near BT.709's that they are taken as they are.
OTHER_PRIMARIES = ("bt2020", "smpte428", "smpte431", "smpte432", "film")
OTHER_TRANSFERS = (*PEAK_NITS, "linear", "log100", "log316", "smpte428")
UNSTATED = ("unknown", "reserved")
ACCURATE = "flags=bicubic+accurate_rnd+full_chroma_int"
OVER_WHITE = (
    "split[copy][front];[copy]lutrgb=r=maxval:g=maxval:b=maxval:a=maxval[white];[white][front]overlay=format=gbrp"
)


def read_windows(path: Path, size: ResolvedRequest, frame_multiple: int) -> Iterator[Frames]:
    """Covers the whole clip with windows of `size.num_frames`, and holds only one window in memory.

    The last window ends with the clip, so it may overlap the one before. A clip that is shorter than a window
    gives one of the greatest length that the VAE takes. Up to `frame_multiple` - 1 frames may be left over.
    """
    window: deque[Frames] = deque(maxlen=size.num_frames)
    unused = 0
    for frame in _frames(path, size):
        window.append(frame)
        unused += 1
        if unused == size.num_frames:
            yield np.stack(window)
            unused = 0
    if not window:
        raise unreadable(path, "it has no frames")
    if len(window) < size.num_frames:
        yield np.stack(window)[: (len(window) - 1) // frame_multiple * frame_multiple + 1]
    elif unused >= frame_multiple:
        yield np.stack(window)


def _frames(path: Path, size: ResolvedRequest) -> Iterator[Frames]:
    kind, animated = image_kind(path) if path.suffix.lower() in STILL_SUFFIXES else (None, False)
    # Pillow reads ICC profiles, and ffmpeg reads the video colour tags that PNG and AVIF may have in their place.
    if kind and not animated and not (kind in ("PNG", "AVIF") and _colour_conversion(probe(path))):
        yield from read_still(path, size.width, size.height)
        return
    facts = probe(path)
    if animated and facts.single_frame:
        raise unreadable(path, f"only the first frame of this animated {kind} can be read: convert it to a video")
    # ffmpeg itself applies the rotation, the edit list and the range, and passes over cover art.
    picture = ["-an", "-sn", "-vf", ",".join(_filters(facts, size)), "-fps_mode", "passthrough", "-f", "rawvideo"]
    frame_bytes = size.height * size.width * 3
    with ffmpeg_on_clip(path, "-xerror", *facts.input_arguments, *picture, "pipe:1") as (output, _):
        frames = BufferedReader(cast(RawIOBase, output))
        while len(data := frames.read(frame_bytes)) == frame_bytes:
            yield np.frombuffer(data, np.uint8).reshape(size.height, size.width, 3)


def _filters(facts: ClipFacts, size: ResolvedRequest) -> Iterator[str]:
    if not facts.single_frame:  # One frame stays one, however long it is shown.
        if min(facts.width, facts.height) >= 8 and not facts.has_alpha:
            yield "bwdif=mode=send_frame:deint=interlaced"
        yield f"fps={size.fps}:eof_action=pass"
    matrix = f"in_color_matrix={_matrix(facts)}"
    if facts.has_alpha:
        yield f"scale={matrix}:{ACCURATE},format=gbrap,{OVER_WHITE}"
    # `dar` is the shape as displayed, so this also makes the pixels square.
    cover = f"w='max({size.width},round({size.height}*dar))':h='max({size.height},round({size.width}/dar))'"
    yield f"scale={cover}:{matrix}:{ACCURATE}"
    yield from _colour_conversion(facts)
    yield f"format=rgb24,setsar=1,crop={size.width}:{size.height}"


def _matrix(facts: ClipFacts) -> str:
    """Where a file does not state its YCbCr matrix, this assumes the one that players do."""
    if facts.matrix not in UNSTATED:
        return "auto"
    if facts.primaries == "bt2020" or facts.transfer in PEAK_NITS:
        return "bt2020"
    high_definition = max(facts.width, facts.height) >= 1280 or min(facts.width, facts.height) > 576
    return "bt709" if high_definition or facts.primaries == "bt709" else "bt601"


def _colour_conversion(facts: ClipFacts) -> list[str]:
    """Gives the filters that bring HDR or a wide gamut to BT.709, by way of linear light. Other clips need none."""
    hdr, primaries = facts.transfer in PEAK_NITS, facts.primaries
    if primaries in UNSTATED:
        primaries = "bt2020" if hdr or facts.matrix.startswith("bt2020") else "bt709"
    if primaries not in OTHER_PRIMARIES and facts.transfer not in OTHER_TRANSFERS:
        return []
    transfer = facts.transfer if facts.transfer in (*OTHER_TRANSFERS, "iec61966-2-1") else "bt709"
    filters = [
        f"format=gbrp16le,setparams=color_primaries={primaries}:color_trc={transfer}",
        f"zscale=transfer=linear:primaries=bt709:npl={REFERENCE_WHITE},format=gbrpf32le",
    ]
    if hdr:
        filters.append(f"tonemap=mobius:param={KNEE}:desat=0:peak={PEAK_NITS[facts.transfer] / REFERENCE_WHITE}")
    # An SDR clip gets its own curve back, so that its greys do not change.
    return [*filters, f"zscale=transfer={'iec61966-2-1' if transfer == 'iec61966-2-1' else 'bt709'},format=gbrp"]
