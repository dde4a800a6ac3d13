"""The container: a line that names the format, then gzipped JSON."""

from __future__ import annotations

import gzip
import itertools
import operator
import os
import re
import stat
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from workbench.common.collector import without_gc
from workbench.record.failures import Failure
from workbench.record.source import LINES_AROUND, Place
from workbench.record.stored import Stored
from workbench.store import format1, limits, schema
from workbench.store.budget import is_affordable, most_unpacked
from workbench.store.output import write_output
from workbench.store.privacy import scrubber
from workbench.store.reading import stored_from
from workbench.store.redaction import redaction_of
from workbench.store.resolution import Resolver
from workbench.store.sorts import TRACE
from workbench.store.writing import Changes, document_of

VERSION = 2
MOST_PACKED, MOST_UNPACKED = 64_000_000, 256_000_000
_MAGIC = b"WBTRACE "
_HEADER = re.compile(rb"WBTRACE (\d{1,9})(?: (\d{1,18}))?")


@without_gc
def save(path: Path, stored: Stored, whole_source: bool) -> None:
    resolver, scrub = Resolver(), scrubber()
    redaction = {} if whole_source else redaction_of(stored, resolver)
    cuts: Changes = {Place: _without_far_lines, Failure: _with_few_ranges}
    document = document_of(stored, resolver, redaction, cuts, kept_as=_as_json)
    # A file's name can have lone surrogates, which UTF-8 cannot hold.
    document.texts = [scrub(own).encode(errors="replace").decode() for own in document.texts]
    text = msgspec.json.encode(document, enc_hook=operator.index)
    packed = gzip.compress(text, 3, mtime=0)
    if not is_affordable(text, len(packed)):  # It would not open, for being packed so well.
        packed = gzip.compress(text, 0, mtime=0)
    if len(text) > MOST_UNPACKED or len(packed) > MOST_PACKED:
        raise ValueError(f"cannot save {str(path)!r}: {_too_large()}; record with a smaller buffer")
    write_output(path, TRACE, _MAGIC + b"%d %d\n" % (VERSION, len(text)) + packed)


def _as_json(rows: Sequence[Any]) -> list[msgspec.Raw]:
    """Rows take far more memory than their text. Without its brackets, it joins the others."""
    return [msgspec.Raw(msgspec.json.encode(rows, enc_hook=operator.index)[1:-1])]


def _without_far_lines(place: Place) -> Place:
    """Of a library's file, only the lines that the panels show are saved."""
    if place.is_user:
        return place
    first = max(place.line - 1 - LINES_AROUND, 0)
    lines = [""] * first + list(place.lines[first : place.line + LINES_AROUND])
    return replace(place, lines=lines, code="".join(lines))


def _with_few_ranges(failure: Failure) -> Failure:
    ranges = itertools.islice(failure.ranges.items(), limits.MOST_RANGES)
    return replace(failure, ranges=dict(ranges))


@without_gc
def load(path: Path) -> Stored:
    """Raises OSError if it cannot be read, and ValueError if it is no trace that we can open."""
    try:
        version, text = _unpacked(path)
        try:
            return _decoded(version, text)
        except IndexError:
            raise ValueError("it is damaged: it refers to a row that is not there") from None
        except (ValueError, RecursionError, msgspec.DecodeError) as problem:
            raise ValueError(f"it is damaged: {str(problem)[:200]}") from None
    except ValueError as problem:
        raise ValueError(f"cannot open {str(path)!r}: {problem}") from None


def _decoded(version: int, text: bytes) -> Stored:
    if version == 1:
        document = format1.migrated(text)
    else:
        document = msgspec.json.decode(text, type=schema.checked_document())
    limits.check_document(document)
    stored = stored_from(document)
    limits.check_stored(stored)
    return stored


def _too_large() -> str:
    return f"a trace may take {MOST_PACKED // 10**6} MB, or {MOST_UNPACKED // 10**6} MB unpacked"


def _unpacked(path: Path) -> tuple[int, bytes]:
    """Its format, and its JSON."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a file")
    with path.open("rb") as file:
        line = file.readline(64)
        header = _HEADER.match(line)
        if header is None:
            is_cut = bool(line) and _MAGIC.startswith(line)
            raise ValueError("it is truncated" if is_cut else "it is not a workbench trace")
        if int(header[1]) > VERSION:
            raise ValueError(
                f"it is in format {int(header[1])}, and this workbench reads up to "
                f"{VERSION}: upgrade it"
            )
        if header[2] is None or not line.endswith(b"\n"):
            raise ValueError("it is truncated")
        size, packed = int(header[2]), status.st_size - len(line)
        if size > MOST_UNPACKED or packed > MOST_PACKED:
            raise ValueError(f"it is too large: {_too_large()}")
        unpacker = zlib.decompressobj(wbits=31)
        try:
            text = unpacker.decompress(file.read(MOST_PACKED), min(size, most_unpacked(packed)) + 1)
        except zlib.error as problem:
            raise ValueError(f"it is damaged: {problem}") from None
    if not is_affordable(text, packed):
        raise ValueError("it is damaged: it unpacks to far more than a trace of its size does")
    if len(text) <= size and not unpacker.eof:
        raise ValueError("it is truncated")
    if len(text) != size or unpacker.unused_data:
        raise ValueError("it is damaged: it is not of the size that it states")
    return int(header[1]), text
