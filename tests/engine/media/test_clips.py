"""A clip gives the picture that a player shows, whatever its metadata says. Colours follow the standards."""

import random
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageCms

from splitreel.errors import DataError
from splitreel.media.clips import read_windows
from splitreel.media.mp4 import ffmpeg

RED, BLUE, WHITE = (200, 30, 30), (30, 30, 200), (255, 255, 255)
LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}  # red's share, and blue's
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087


def windows(path, width=16, height=16, num_frames=81):
    return list(read_windows(path, SimpleNamespace(width=width, height=height, num_frames=num_frames, fps=16), 4))


def frames(path, **size):
    (window,) = windows(path, **size)
    return window


def near(pixels, colour, within=3):
    return np.abs(np.asarray(pixels, float) - colour).max() <= within


def convert(path, *arguments):
    with ffmpeg(*map(str, arguments), f"file:{path}"):
        pass
    return path


def encode(path, pixels, *arguments, pixel_format="rgb24", size=None, rate=16):
    raw = path.with_name("raw")
    raw.write_bytes(pixels.tobytes())
    size = size or f"{pixels.shape[2]}x{pixels.shape[1]}"
    source = ["-f", "rawvideo", "-pix_fmt", pixel_format, "-s", size, "-r", rate, "-i", raw]
    return convert(path, *source, *(arguments or ("-c:v", "ffv1")))


def flat_clip(path, signal, matrix, tags, size=(32, 32), full_range=False):
    """Writes two 10-bit frames of one colour, given as R'G'B' from 0 to 1."""
    (red, green, blue), (kr, kb) = signal, LUMA[matrix]
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    black, luma_span, chroma_span = (0, 1023, 1023) if full_range else (64, 876, 896)
    chroma = [512 + chroma_span * (value - luma) / (2 - 2 * k) for value, k in ((blue, kb), (red, kr))]
    planes = np.round([black + luma_span * luma, *chroma]).astype("<u2").repeat(size[0] * size[1])
    options = ("-vf", f"setparams={tags}" if tags else "null", "-c:v", "ffv1")
    return encode(path, np.tile(planes, 2), *options, pixel_format="yuv444p10le", size="{}x{}".format(*size))


def pq(light):
    power = (light * 203 / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(light):
    scene = (light * 203 / 1000) ** (1 / 1.2)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(abs(12 * scene - 0.28466892)) + 0.55991073)


CURVES = {"arib-std-b67": hlg, "smpte2084": pq, "bt2020-10": lambda light: light ** (1 / 2.4)}


def wide_clip(path, light, transfer):
    tags = f"colorspace=bt2020nc:color_primaries=bt2020:color_trc={transfer}:range=tv"
    return flat_clip(path, CURVES[transfer](BT709_TO_BT2020 @ light), "bt2020", tags)


@pytest.mark.parametrize("transfer", CURVES)
def test_hdr_and_a_wide_gamut_come_back_as_bt709(tmp_path, transfer):
    assert near(frames(wide_clip(tmp_path / "a.mkv", (np.array(RED) / 255) ** 2.4, transfer)), RED)


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_highlights_are_compressed_and_not_clipped(tmp_path, transfer):
    greys = [frames(wide_clip(tmp_path / "a.mkv", np.full(3, light), transfer)).mean() for light in (1, 2, 4.9)]
    assert 225 < greys[0] < greys[1] < greys[2]


@pytest.mark.parametrize(
    ("matrix", "tags", "size"),
    [
        ("bt709", "", (1280, 536)),
        ("bt709", "", (720, 960)),
        ("bt601", "", (480, 832)),
        ("bt601", "colorspace=smpte170m", (1280, 720)),
        ("bt709", "colorspace=bt709:range=pc", (32, 32)),
    ],
)
def test_the_matrix_and_range_are_the_tags_or_else_follow_from_the_size(tmp_path, matrix, tags, size):
    assert near(frames(flat_clip(tmp_path / "a.mkv", np.array(RED) / 255, matrix, tags, size, "pc" in tags)), RED, 2)


def red_beside_blue(count=1):
    """Red on the left and blue on the right."""
    return np.array([RED, BLUE], np.uint8).repeat(16, 0)[None, None].repeat(32, 1).repeat(count, 0)


def test_a_rotation_is_applied(tmp_path):
    stored = encode(tmp_path / "a.mov", red_beside_blue(2), "-c:v", "png")
    frame = frames(convert(tmp_path / "b.mov", "-display_rotation", 90, "-i", stored, "-c", "copy"))[0]
    assert near(frame[0], BLUE) and near(frame[-1], RED)


def test_wide_pixels_are_made_square(tmp_path):
    picture = np.full((2, 32, 32, 3), BLUE, np.uint8)
    picture[:, :, 6:26] = RED  # At twice the width, the blue edges lie outside the central square.
    assert near(frames(encode(tmp_path / "a.mkv", picture, "-vf", "setsar=2", "-c:v", "ffv1")), RED, 8)


def test_fields_of_different_moments_are_not_woven_together(tmp_path):
    fields = np.arange(0, 240, 24, dtype=np.uint8).reshape(5, 2)
    woven = np.tile(fields, 16)[:, :, None, None].repeat(32, 2).repeat(3, 3)
    path = encode(tmp_path / "a.mkv", woven, "-vf", "setfield=tff", "-c:v", "ffv1")
    assert near(frames(path, width=32, height=32)[2, 4:-4], fields[2, 0])


def numbered(count):
    return np.arange(count, dtype=np.uint8)[:, None, None, None] * np.ones((16, 16, 3), np.uint8)


def numbers(window):
    return window[:, 8, 8, 0].tolist()


def test_a_variable_frame_rate_is_resampled_by_time(tmp_path):
    slowing = ("-vf", "setpts='if(lt(N,4),N,2*N-4)/16/TB'", "-fps_mode", "passthrough", "-c:v", "ffv1")
    assert numbers(frames(encode(tmp_path / "a.mkv", numbered(7), *slowing))) == [0, 1, 2, 3, 4, 4, 5, 5, 6]


def test_an_edit_list_hides_frames_and_a_late_start_adds_none(tmp_path):
    stored = encode(tmp_path / "a.mp4", numbered(13), "-c:v", "libx264rgb", "-qp", 0)
    assert numbers(frames(convert(tmp_path / "b.mp4", "-ss", 0.5, "-i", stored, "-c", "copy"))) == [8, 9, 10, 11, 12]
    late = convert(tmp_path / "c.mkv", "-f", "lavfi", "-i", "sine=d=2", "-itsoffset", 1, "-i", stored, "-c:v", "copy")
    assert numbers(frames(late)) == list(range(13))


def test_cover_art_is_not_the_video(tmp_path):
    Image.new("RGB", (64, 64), BLUE).save(tmp_path / "cover.png")
    stored = encode(tmp_path / "a.mp4", numbered(5), "-c:v", "libx264rgb", "-qp", 0)
    cover = ("-i", tmp_path / "cover.png", "-map", 0, "-map", 1, "-c:v", "copy", "-disposition:1", "attached_pic")
    assert numbers(frames(convert(tmp_path / "b.mp4", "-i", stored, *cover))) == [0, 1, 2, 3, 4]
    with pytest.raises(DataError, match="cover art, and no video"):
        frames(convert(tmp_path / "c.mp4", "-f", "lavfi", "-i", "sine=d=1", *cover))


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mov", "qtrle"), ("a.webm", "libvpx-vp9"), ("a.png", "png"), ("a.apng", "apng")]
)
def test_what_is_transparent_is_white(tmp_path, name, codec):
    picture = red_beside_blue(1 if codec == "png" else 5)
    picture = np.concatenate([picture, 255 * (picture[..., :1] == RED[0]).astype(np.uint8)], -1)
    options = ("-c:v", codec, "-pix_fmt", "yuva420p") if "vp9" in codec else ("-c:v", codec)
    read = frames(encode(tmp_path / name, picture, *options, pixel_format="rgba"))
    assert len(read) == len(picture) and near(read[:, :, :4], RED, 6) and near(read[:, :, -4:], WHITE, 6)


@pytest.mark.parametrize("name", ["a.jpg", "a %d.png", "a.WEBP", "a.tiff", "a.avif"])
def test_a_still_is_one_upright_frame(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6  # A viewer turns it clockwise.
    Image.fromarray(red_beside_blue()[0]).save(tmp_path / name, exif=exif, quality=100)
    (frame,) = frames(tmp_path / name)
    assert near(frame[0], RED, 6) and near(frame[-1], BLUE, 6)


def test_a_stills_profile_depth_and_hdr_tags_are_honoured(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    Image.new("RGB", (16, 16), BLUE).save(tmp_path / "profile.png", icc_profile=swapped)
    assert near(frames(tmp_path / "profile.png"), RED)

    Image.fromarray(np.full((16, 16), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert near(frames(tmp_path / "deep.png"), 100, 0)

    signal = np.round(255 * pq(BT709_TO_BT2020 @ (np.array(RED) / 255) ** 2.4)).astype(int)
    Image.new("RGB", (16, 16), tuple(signal)).save(path := tmp_path / "hdr.png")
    data, tags = path.read_bytes(), b"cICP\x09\x10\x00\x01"
    path.write_bytes(data[:33] + struct.pack(">I8sI", 4, tags, zlib.crc32(tags)) + data[33:])
    assert near(frames(path), RED, 6)


@pytest.mark.parametrize("milliseconds", [0, 20, 5000])
def test_a_gif_of_one_frame_is_one_frame(tmp_path, milliseconds):
    Image.new("RGB", (16, 16), RED).save(tmp_path / "a.gif", duration=milliseconds)
    (frame,) = frames(tmp_path / "a.gif")
    assert near(frame, RED)


@pytest.mark.parametrize(
    ("count", "starts", "length"), [(60, [0, 17, 34, 43], 17), (37, [0, 17], 17), (17, [0], 17), (15, [0], 13)]
)
def test_windows_cover_the_whole_clip(tmp_path, count, starts, length):
    found = windows(encode(tmp_path / "a.mkv", numbered(count)), num_frames=17)
    assert [numbers(window) for window in found] == [list(range(start, start + length)) for start in starts]


@pytest.mark.parametrize("suffix", ["mkv", "webm", "mp4", "avi", "gif", "ogv", "ts", "wmv", "mxf", "jpg", "png"])
def test_a_file_that_is_cut_short_is_refused_by_name(tmp_path, suffix):
    still = suffix in ("jpg", "png")
    sound = () if still or suffix == "gif" else ("-f", "lavfi", "-i", "sine=d=2:r=48000")
    options = ("-frames:v", 1) if still else ("-movflags", "+faststart") if suffix == "mp4" else ()
    path = convert(tmp_path / f"a.{suffix}", "-f", "lavfi", "-i", "testsrc=s=64x48:d=2", *sound, *options)
    assert len(windows(path, num_frames=17)) == (1 if still else 2)
    data, draw = path.read_bytes(), random.Random(suffix)
    for _ in range(4):
        path.write_bytes(data[: int(len(data) * draw.uniform(0.1, 0.9))])
        with pytest.raises(DataError, match=rf"cannot read the clip .*a\.{suffix}"):
            windows(path, num_frames=17)
