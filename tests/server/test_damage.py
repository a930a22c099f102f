"""Stored files and rows that are damaged, missing or empty."""

import asyncio
import contextlib
import random
import shutil

import httpx
import pytest
import torch

from data_folders import OLD_FOLDER, contents, sql
from server import LONG_DECODE, PROMPT, QUICK
from splitreel import OptionError
from splitreel.sampling.state import ResumeState
from splitreel_server.storage.errors import DamagedFile
from splitreel_server.storage.folder import FILES, DataFolder
from splitreel_server.storage.job_store import JobFilter
from splitreel_server.storage.rows import COLUMNS, ESSENTIAL_COLUMNS
from splitreel_server.storage.storage import Storage

DAMAGE = {
    "missing": lambda data: None,
    "empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "last byte": lambda data: data[:-1],
    "zeros": lambda data: data[:-300] + bytes(200) + data[-100:],
}


@contextlib.contextmanager
def damaged(path, how):
    whole = path.read_bytes()
    path.unlink()
    if (data := DAMAGE[how](whole)) is not None:
        path.write_bytes(data)
    yield
    path.write_bytes(whole)


@contextlib.contextmanager
def opened(data):
    with contextlib.closing(DataFolder(data, 0)) as folder:
        storage = Storage(folder)
        with contextlib.closing(storage.database):
            storage.begin_writing()
            yield storage


def every_job(storage):
    return asyncio.run(storage.records.page(JobFilter(newest_first=False), None, 100, []))


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(OLD_FOLDER, tmp_path / "data")


def test_a_state_with_any_byte_changed_or_another_label_is_not_used():
    data = ResumeState(3, torch.ones(8), {"last": torch.ones(2)}, {}).to_bytes("job and weights")
    assert ResumeState.from_bytes(data, "cpu", "job and weights").done == 3
    assert ResumeState.from_bytes(data, "cpu", "job and other weights") is None
    for index in range(len(data)):
        changed = data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]
        assert ResumeState.from_bytes(changed, "cpu", "job and weights") is None, index


@pytest.mark.parametrize("variant", FILES)
def test_a_damaged_file_is_an_error_and_not_a_download(demo, variant):
    demo.video(job_id := demo.create(**QUICK))
    routes = [f"content?variant={variant}", "stream"] if variant == "video" else [f"content?variant={variant}"]
    for how in DAMAGE:
        with damaged(demo.data / "videos" / job_id / FILES[variant], how):
            for route in routes:
                answer = demo.http.get(f"/v1/videos/{job_id}/{route}", headers={"Range": "bytes=0-9"})
                assert answer.status_code == 500, (how, route)
                assert f"{FILES[variant]} is damaged" in answer.json()["error"]["message"]
    assert demo.http.get(f"/v1/videos/{job_id}/{routes[0]}").status_code == 200
    assert any("is damaged" in line for line in demo.log(job_id))


@pytest.mark.parametrize("variant", FILES)
def test_a_file_of_the_last_release_is_checked_by_decoding_and_then_gets_a_checksum(data, variant):
    with opened(data) as storage:
        job_id = every_job(storage)[0].id

        def check():
            return asyncio.run(storage.checked_content(storage.records.get(job_id), variant))

        path = storage.folder.content(job_id, variant)
        for how in DAMAGE.keys() - ({"zeros"} if path.suffix == ".jpg" else set()):  # Zeros are valid in a JPEG.
            with damaged(path, how), pytest.raises(DamagedFile):
                check()
                pytest.fail(f"{how} was not noticed")
        assert check() == path
        path.write_bytes(path.read_bytes().replace(b"Lav", b"Law"))  # the encoder's name, which no decoder reads
        with pytest.raises(DamagedFile, match="differs"):
            check()


@pytest.mark.long
def test_a_job_whose_stream_is_damaged_decodes_again(demo):
    request = LONG_DECODE | {"width": 96, "height": 96}
    job_id = demo.create(**request)
    with demo.http.stream("GET", f"/v1/videos/{job_id}/stream") as response:
        chunks = response.iter_raw()
        next(chunks)
        (stream,) = demo.data.glob(f"work/{job_id}/stream-*")
        with stream.open("r+b") as file:
            file.write(b"\xff")
        with pytest.raises(httpx.RemoteProtocolError):
            list(chunks)
    assert demo.video(job_id) == demo.video(demo.create(**request)) and demo.log(job_id).count("started") == 2


@pytest.mark.parametrize("value", ["CAST(x'ff' AS TEXT)", "x'00ff'", "'[{'", "9e999"])
def test_a_bad_value_in_any_column_affects_only_its_job(data, value, caplog):
    with opened(data) as storage:
        first, *others = every_job(storage)
        for column in set(COLUMNS) - {"id"}:
            ((stored,),) = sql(data, f"SELECT {column} FROM jobs WHERE id = ?", first.id)
            sql(data, f"UPDATE jobs SET {column} = {value} WHERE id = ?", first.id)
            record, *rest = every_job(storage)
            assert rest == others and (record.id, record.owner) == (first.id, "default"), column
            if column in ESSENTIAL_COLUMNS - {"fingerprint"}:  # A demo job does not depend on its fingerprint.
                assert (record.error.code, record.prompt) == ("damaged", ""), column
            elif column != "fingerprint":
                assert record.completed and record.request == first.request, column
            sql(data, f"UPDATE jobs SET {column} = ? WHERE id = ?", stored, first.id)
    assert len(caplog.messages) == 1 and first.id in caplog.messages[0]


def test_a_changed_byte_in_the_database_file_affects_only_its_job_which_can_be_deleted(data):
    with opened(data) as storage:
        jobs = every_job(storage)
    (victim,) = [job for job in jobs if job.prompt == "a red fox"]
    others, path = [job for job in jobs if job != victim], data / "jobs.sqlite3"
    whole, draw = path.read_bytes(), random.Random(0)
    start = whole.index(f"{victim.id}demo".encode())  # The row's header, with the types of its values, comes before.
    end = whole.index(b"a red fox", whole.index(b"a red fox", start) + 1)
    for index in [*range(start - 24, start, 2), start + 20, *draw.sample(range(start, end), 12)]:
        path.write_bytes(whole[:index] + bytes([whole[index] ^ draw.choice([1, 0x80])]) + whole[index + 1 :])
        with opened(data) as storage:
            assert [job for job in every_job(storage) if job.id != victim.id] == others, index - start
            assert storage.records.get(victim.id).request in (None, victim.request)
            assert {job.id for job in others if job.finished_at is None} <= {
                job.id for job in storage.records.unfinished()
            }
            asyncio.run(storage.erase([victim.id]))
            assert every_job(storage) == others and b"a red fox" not in path.read_bytes(), index - start


def test_a_damaged_row_is_listed_as_failed_and_can_be_deleted(demo):
    job_id, healthy = demo.create(**QUICK), demo.create(**QUICK)
    demo.video(healthy), demo.video(job_id)
    sql(demo.data, "UPDATE jobs SET request = replace(request, 'red', 'rad') WHERE id = ?", job_id)
    other, job = demo.http.get("/v1/videos?limit=2").json()["data"]
    assert (other["prompt"], job["status"], job["error"]["code"]) == (PROMPT, "failed", "damaged")
    assert demo.job(job_id) == job and any("damaged" in line for line in demo.log(job_id))
    assert demo.http.delete(f"/v1/videos/{job_id}").json()["deleted"] and job_id not in " ".join(demo.files())


@pytest.mark.parametrize("how", ["missing", "empty", "half", "no tables", "not a database"])
def test_a_lost_database_is_refused_with_nothing_deleted(data, how):
    path = data / "jobs.sqlite3"
    whole = path.read_bytes()
    path.unlink()
    if how == "no tables":
        sql(data, "PRAGMA journal_mode = WAL")
    elif how != "missing":
        path.write_bytes(bytes(len(whole)) if how == "not a database" else DAMAGE[how](whole))
    before = contents(data)
    with pytest.raises(OptionError, match="restore it from a backup"), opened(data):
        pass
    assert contents(data) == before


def test_files_that_no_row_names_are_left_alone(data):
    sql(data, "DELETE FROM jobs")
    files = {path for path in contents(data) if path.parent != data}
    with opened(data):
        assert len(files) == 4 and files <= set(contents(data))
