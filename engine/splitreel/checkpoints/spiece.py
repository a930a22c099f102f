"""Makes the `tokenizer.json` of a T5 tokenizer that was saved with only its SentencePiece model.

transformers can do this too, but it needs torch and the sentencepiece package, and gives umT5 the wrong unknown token.
"""

import hashlib
import struct
from collections import defaultdict
from pathlib import Path
from typing import Any

from google.protobuf.empty_pb2 import Empty  # type: ignore[import-untyped]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from google.protobuf.unknown_fields import UnknownFieldSet  # type: ignore[import-untyped]
from platformdirs import user_cache_path
from pydantic import BaseModel, Field
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from splitreel.errors import CheckpointError
from splitreel.files import atomically
from splitreel.schema import read_json

# The numbers of fields and enumerations in sentencepiece_model.proto.
PIECES, TRAINER_SPEC, NORMALIZER_SPEC = 1, 2, 3
PIECE_TEXT, PIECE_SCORE, PIECE_TYPE = 1, 2, 3
MODEL_TYPE, PRECOMPILED_CHARSMAP = 3, 2
UNIGRAM = 1
UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4
END = "</s>"


class TokenizerConfig(BaseModel):
    """Holds the one setting of `tokenizer_config.json` that the conversion needs."""

    extra_ids: int = Field(default=100, ge=0, le=100_000)


def converted_tokenizer(spiece: Path) -> Path:
    """The result is kept in the user's cache, because the model's folder is not ours to write in."""
    config = spiece.with_name("tokenizer_config.json")
    extra_ids = (read_json(config, TokenizerConfig) if config.is_file() else TokenizerConfig()).extra_ids
    content = spiece.read_bytes()
    folder = user_cache_path("splitreel") / "tokenizers" / f"{hashlib.sha256(content).hexdigest()}-{extra_ids}"
    path = folder / "tokenizer.json"
    if not path.is_file():
        try:
            tokenizer = _convert(content, extra_ids)
        except (DecodeError, ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
            raise CheckpointError(f"{spiece} is not the SentencePiece model of a T5 tokenizer: {error}") from error
        folder.mkdir(parents=True, exist_ok=True)
        with atomically(path) as partial:
            tokenizer.save(str(partial), pretty=False)
    return path


def _fields(message: bytes) -> dict[int, list[Any]]:
    """Returns the values in a protobuf message, by field number."""
    fields = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        fields[field.field_number].append(field.data)
    return fields


def _convert(content: bytes, extra_ids: int) -> Tokenizer:
    model = _fields(content)
    if _fields(b"".join(model[TRAINER_SPEC]))[MODEL_TYPE] not in ([], [UNIGRAM]):
        raise ValueError("it is not a unigram model")
    vocabulary, types = [], []
    for piece in map(_fields, model[PIECES]):
        (score,) = struct.unpack("<f", struct.pack("<I", piece.get(PIECE_SCORE, [0])[0]))
        vocabulary.append((piece[PIECE_TEXT][0].decode(), score))
        types.append(piece.get(PIECE_TYPE, [None])[0])
    if UNKNOWN not in types:
        raise ValueError("it has no unknown token")
    texts = [text for text, _ in vocabulary]
    special = [text for text, kind in zip(texts, types, strict=True) if kind in (UNKNOWN, CONTROL, USER_DEFINED)]
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(extra_ids))]

    tokenizer = Tokenizer(models.Unigram(vocabulary, unk_id=types.index(UNKNOWN)))
    tokenizer.add_special_tokens(special + sentinels)
    character_maps = _fields(b"".join(model[NORMALIZER_SPEC]))[PRECOMPILED_CHARSMAP]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Precompiled(each) for each in character_maps if each])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, texts.index(END))])
    return tokenizer
