"""Reads `tokenizer.model`, for checkpoints that have no other tokenizer.

Fields are read by their numbers in sentencepiece_model.proto: the `sentencepiece` package's own
classes demand a newer protobuf than Triton's client allows.
"""

import struct
from pathlib import Path
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from ropeway.core.errors import ModelLoadError
from ropeway.text.tokenizer_pipelines import PieceType

_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3  # Of the model.
_TEXT, _SCORE, _TYPE = 1, 2, 3  # Of a piece.
_MODEL_TYPE, _BPE = 3, 2  # Of the trainer, and its value.
_CHARACTER_MAP, _ADDS_PREFIX_SPACE, _JOINS_SPACES = 2, 3, 4  # Of the normalizer.


def read_pieces(path: Path) -> tuple[list[str], list[int], list[float], bool]:
    """The pieces' texts, types and scores, and whether a space is put before a text."""
    try:
        fields = _fields(path.read_bytes())
        pieces = [dict(_fields(data)) for number, data in fields if number == _PIECES]
        trainer, normalizer = (dict(_fields(dict(fields)[n])) for n in (_TRAINER, _NORMALIZER))
        texts = [piece[_TEXT].decode() for piece in pieces]
        types = [piece.get(_TYPE, PieceType.NORMAL) for piece in pieces]
        scores = [struct.unpack("f", struct.pack("I", piece.get(_SCORE, 0)))[0] for piece in pieces]
    except (OSError, DecodeError, KeyError, TypeError, ValueError) as error:
        raise ModelLoadError(f"Cannot read {path} as a SentencePiece model: {error}") from error
    rewrites_text = normalizer.get(_CHARACTER_MAP) or normalizer.get(_JOINS_SPACES, True)
    if trainer.get(_MODEL_TYPE) != _BPE or rewrites_text:
        raise ModelLoadError(
            f"{path} is not a SentencePiece BPE model that leaves text as it is. Have transformers "
            "save it as tokenizer.json."
        )
    return texts, types, scores, bool(normalizer.get(_ADDS_PREFIX_SPACE, True))


def _fields(message: bytes) -> list[tuple[int, Any]]:
    fields: Any = UnknownFieldSet(Empty.FromString(message))  # Its stub omits that it iterates.
    return [(each.field_number, each.data) for each in fields]
