import io
import threading

import numpy as np
import pytest

from compare import read_mp4
from splitreel import Engine, GenerationError, OptionError, VideoRequest
from splitreel.media.mp4 import Mp4Stream, finish_stream, write_mp4

av = pytest.importorskip("av")


def noise(count, height=48, width=64):
    return np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)


def test_pure_colours_are_converted_as_bt709_and_tagged_so(tmp_path):
    write_mp4(tmp_path / "rgb.mp4", np.broadcast_to(255 * np.eye(3, dtype=np.uint8)[:, None, None], (3, 32, 32, 3)), 16)
    with av.open(tmp_path / "rgb.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, container.streams.video[0].average_rate) == ("h264", "yuv420p", 16)
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
        yuv = [[bytes(plane)[0] for plane in frame.planes] for frame in container.decode(video=0)]
    assert np.abs(np.array(yuv) - [[63, 102, 240], [173, 42, 26], [32, 240, 118]]).max() <= 1  # the standard's values


@pytest.mark.parametrize("shape", [(1, 16, 16), (81, 24, 40)])
def test_the_size_and_frame_count_are_never_changed(tmp_path, shape):
    write_mp4(tmp_path / "out.mp4", noise(*shape), 24)
    assert read_mp4((tmp_path / "out.mp4").read_bytes()).shape == (*shape, 3)


def test_a_stream_plays_before_it_ends_and_becomes_a_seekable_file_of_the_same_frames(tmp_path):
    frames, received, playable = noise(13), io.BytesIO(), threading.Event()

    def sink(data):
        received.write(data)
        if received.getvalue().count(b"moof") >= 2:
            playable.set()

    with Mp4Stream(64, 48, 16, sink) as stream:
        stream.write(frames[:1])
        stream.write(frames[1:5])
        assert playable.wait(20), "ffmpeg held back the first five frames"
        stream.write(frames[5:])
    (tmp_path / "live").write_bytes(received.getvalue())
    finish_stream(tmp_path / "live", 13, tmp_path / "out.mp4", tmp_path / "one.jpg", tmp_path / "many.jpg")
    write_mp4(tmp_path / "direct.mp4", frames, 16)
    seekable = (tmp_path / "out.mp4").read_bytes()
    assert b"moof" not in seekable and seekable.index(b"moov") < seekable.index(b"mdat")
    for data in (seekable, received.getvalue()):
        assert np.array_equal(read_mp4(data), read_mp4((tmp_path / "direct.mp4").read_bytes()))
    with av.open(tmp_path / "out.mp4") as container:
        assert container.duration == 13 / 16 * av.time_base


def test_a_failure_of_ffmpeg_or_of_either_end_is_raised(tmp_path):
    with pytest.raises(GenerationError, match=r"ffmpeg ended.*No such file"):
        write_mp4(tmp_path / "absent/out.mp4", noise(200), 16)
    with pytest.raises(KeyError), Mp4Stream(64, 48, 16, len) as stream:
        stream.write(noise(3))
        raise KeyError
    with pytest.raises((ZeroDivisionError, GenerationError)), Mp4Stream(64, 48, 16, lambda data: 1 / 0) as stream:
        stream.write(noise(500))


@pytest.mark.parametrize("name", ["-y", "pipe:1", "a b%d; 狐.MP4"])
def test_any_file_name_is_only_a_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Engine.load().generate(VideoRequest(prompt="red", num_frames=5, num_inference_steps=1)).save(name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert len(read_mp4((tmp_path / name).read_bytes())) == 5


def test_a_name_that_promises_another_format_is_refused(tmp_path):
    video = Engine.load().generate(VideoRequest(prompt="red", num_frames=5, num_inference_steps=1))
    for name in ("o.webm", "o.GIF", "o.mp4.mkv", "o.3gp"):
        with pytest.raises(OptionError, match=r"must end in \.mp4"):
            video.save(tmp_path / name)
    video.save(tmp_path / "take 1.5")
    assert [path.name for path in tmp_path.iterdir()] == ["take 1.5"]


@pytest.mark.parametrize("size", [(16, 8192), (8192, 16)])
def test_the_thinnest_video_still_gets_its_pictures(tmp_path, size):
    write_mp4(tmp_path / "in.mp4", noise(1, *size), 16)
    finish_stream(tmp_path / "in.mp4", 1, *(tmp_path / name for name in ("out.mp4", "one.jpg", "many.jpg")))
    assert sorted(read_mp4((tmp_path / "many.jpg").read_bytes()).shape[1:3]) == [1, 256]
