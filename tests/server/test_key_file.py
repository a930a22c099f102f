import asyncio
import logging

import pytest

from splitreel import OptionError
from splitreel_server.api.keys import ApiKeys, key_digest, parse_key_file
from splitreel_server.storage.owners import Caller

TEXT = "# Schlüssel\nk-1 owner=acme weight=2   # für das Studio\n\n\tk#2\tAdmin=True\t#x\nk3==\n"


def parsed(data):
    good, bad = parse_key_file(data)
    return {key: (fields.owner, fields.admin) for key, fields in good.values()}, bad


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252", "gbk", "mac-roman"])
def test_comments_in_any_encoding_change_nothing(encoding, newline):
    expected = {"k-1": ("acme", False), "k#2": (None, True), "k3==": (None, False)}
    assert parsed(TEXT.replace("\n", newline).encode(encoding)) == (expected, {})


def test_no_part_of_a_comment_becomes_a_key():
    comments = ["\u2028word", "\x85word", "\x0cword", "\x1cword"]
    data = b"".join(f"# a{comment}\n".encode() for comment in comments) + "k1\xa0# 表\n".encode()
    assert parsed(data + "k2 # 表示".encode("shift-jis")) == ({"k1": (None, False), "k2": (None, False)}, {})


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b"secret secret2", "only NAME=VALUE"),
        (b"secret ownr=acme", "only NAME=VALUE"),
        (b"secret owner = acme", "only NAME=VALUE"),
        (b"secret owner=", "owner must be"),
        (b"secret owner=m\xfcller", "owner must be"),
        (b"secret owner=acme, admin=true", "owner must be"),
        (b"secret owner=a owner=b", "given twice"),
        (b"secret admin=secret", "true or false"),
        (b"secret weight=nan", "above 0"),
        (b"secret\xff", "printable ASCII"),
        (b"admin=true", "before its fields"),
    ],
)
def test_a_bad_line_disables_that_line_alone_and_is_not_repeated(line, problem):
    keys, bad = parsed(b"before\n" + line + b"\nafter\n")
    assert list(keys) == ["before", "after"] and list(bad) == [2]
    assert problem in bad[2] and "secret" not in bad[2]


def test_a_key_with_two_meanings_has_neither():
    keys, bad = parsed(b"k admin=true\nk\nsame owner=a\nsame owner=a")
    assert (keys, list(bad)) == ({"same": ("a", False)}, [1, 2])


def test_the_log_gives_each_owner_and_says_that_quotas_are_not_enforced(tmp_path, caplog):
    (path := tmp_path / "keys").write_text("abc\nk-1 owner=acme weight=2 max_queued=50 daily_seconds=3600\n")
    with caplog.at_level(logging.INFO, "splitreel_server"):
        keys = ApiKeys((), path)
        asyncio.run(keys.reload())
    assert caplog.messages == [
        f"{path}, line 1: owner key-ba7816bf8f01cfea",  # the start of SHA-256's published digest of "abc"
        f"{path}, line 2: owner acme",
        f"{path}, line 2: this release does not enforce weight, max_queued, daily_seconds",
    ]
    assert keys.callers[key_digest("k-1")] == Caller("acme")


def test_a_file_that_goes_away_takes_only_its_own_keys_with_it(tmp_path):
    (path := tmp_path / "keys").write_text("filed\n")
    keys = ApiKeys(("given",), path)
    path.unlink()
    asyncio.run(keys.reload())
    assert list(keys.callers) == [key_digest("given")]
    path.write_text("filed\n")
    asyncio.run(keys.reload())
    assert key_digest("filed") in keys.callers
    path.write_text("# no key\n")
    with pytest.raises(OptionError, match="holds no key"):
        ApiKeys((), path)
