"""Keeps the tokens of data files on disk, so that each is tokenized once, and prunes what no run is using.

Each data set has a file NAME.set that lists its latest entries, and each open one a locked file NAME.use.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
import socket
import sys
import time
import uuid
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
from tqdm import tqdm

from megattn.common.cache_folder import UNUSED_SECONDS, cache_folder, make_private
from megattn.common.errors import InputError, writing
from megattn.common.files import open_store
from megattn.config.data import DataSet
from megattn.data.conversations import Conversation
from megattn.data.corpus import Corpus, CorpusFile, FileReader, check_encodable
from megattn.data.encoding import Text, encode_all
from megattn.data.files import File, RemoteFile, is_remote, local_path, reading, size_of, stamp_of, unpacked_name
from megattn.data.store import CACHE_VERSION, TokenFile, dtype_for, open_tokens, write_tokens
from megattn.data.tokenizer import Tokenizer, Written

_SETTING = "data.cache_dir"
_ENTRY_BYTES = 16 << 20  # Smaller files share an entry, since a corpus may have a file for each document.
_FILES_AT_ONCE = 4
_LONGEST_CONVERSATION = 1 << 23  # characters, which take a tokenizer about 1 GB
_DIGEST = re.compile("[0-9a-f]{32}")
_OWN = re.compile(r"[0-9a-f]{32}\.(tokens|digest|set|.*\.partial)")  # The folder may hold the user's files too.


class _Entry(NamedTuple):
    name: str
    files: list[CorpusFile]
    stamps: list[str | None]
    settings: DataSet

    @property
    def size(self) -> int:
        return sum(size_of(each.file) for each in self.files)


class TokenCache:
    """Tokens are memory-mapped, so a `location` in a bucket is mirrored in the default folder."""

    def __init__(self, location: str | None, tokenizer: Tokenizer, most_bytes: float) -> None:
        self._most_bytes = most_bytes
        self._tokenizer, self._url, self._fs = tokenizer, location, None
        if location is not None and is_remote(location):
            try:
                self._fs, self._root = open_store(location)
            except (ImportError, ValueError) as error:
                raise InputError(f"{_SETTING} {location} cannot be opened: {error}") from None
        self.folder = (cache_folder() / "tokens") if location is None or self._fs else local_path(location)
        self._setting = "$MEGATTN_CACHE" if self._fs else _SETTING

    def check(self, corpus: Corpus) -> None:
        """Tries the first document of each file that may be new, so that a wrong column shows at once."""
        sources = []
        for files in (*_groups(corpus.files), *_groups(corpus.held_out)):
            entry = self._entry(files, corpus.settings, None)
            if entry is None or not (self._path(entry).exists() or self._is_in_bucket(entry)):
                sources += [each for each in files if each.kind not in ("text", "python")]
        readers = (self._documents(FileReader(source, corpus.settings), corpus.settings) for source in sources)
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:  # In a bucket, the time goes into waiting.
            list(pool.map(_try_first, readers))

    def tokens(self, corpus: Corpus, sources: list[CorpusFile]) -> tuple[list[TokenFile], Hold]:
        """Returns the tokens of some of the corpus's files, in order, and first makes those that the cache lacks."""
        settings = corpus.settings
        with contextlib.suppress(OSError):  # A cache that is complete may be read-only.
            make_private(self.folder)
        with _progress("Reading new files", None, delay=2) as bar:
            entries = [entry for files in _groups(sources) if (entry := self._entry(files, settings, bar))]
        hold = Hold(self.folder, (entry.name for entry in entries))
        found = {entry.name: open_tokens(self._path(entry)) for entry in entries}
        if missing := list({entry.name: entry for entry in entries if found[entry.name] is None}.values()):
            found |= self._make_all(missing)
        files = [file for entry in entries if (file := found[entry.name]) is not None]
        corpus.note(sources, [held for file in files for held in file.contents])
        places = [x if is_remote(x) else str(local_path(x).absolute()) for x in settings.paths]
        which = [places, settings.split, settings.subset, sources is corpus.held_out]
        hold.prune(_digest([which, self._how(settings)]), self._most_bytes)
        return files, hold

    def _make_all(self, missing: list[_Entry]) -> dict[str, TokenFile]:
        rank, ranks = _process()
        first, made = rank * len(missing) // ranks, {}  # A bucket has no locks, so each process starts elsewhere.
        with _progress("Tokenizing", sum(entry.size for entry in missing)) as bar:
            # The first round passes over the entries that others are making, and the second waits for them.
            for timeout, entry in itertools.product((0, -1), missing[first:] + missing[:first]):
                if entry.name in made:
                    continue
                with writing(self.folder, self._setting), contextlib.suppress(filelock.Timeout):
                    make_private(self.folder)
                    with filelock.FileLock(self.folder / f"{entry.name}.lock", timeout):
                        done = bar.n + entry.size
                        made[entry.name] = open_tokens(self._path(entry)) or self._make(entry, bar)
                        bar.update(done - bar.n)
        return made

    def _make(self, entry: _Entry, bar: tqdm) -> TokenFile:
        # Hosts may share a folder and not its locks, so each has its own unfinished file. Its next run overwrites that.
        path, partial = self._path(entry), self.folder / f"{entry.name}.{socket.gethostname()}.partial"
        try:
            partial.touch(0o600)  # The tokens are as private as their corpus may be.
            if is_new := not self._download(entry, partial):
                self._tokenize(entry, partial, bar)
            partial.chmod(0o600)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if is_new and self._fs is not None:
            with self._using_bucket():
                self._fs.makedirs(self._root, exist_ok=True)
                self._fs.put_file(str(path), f"{self._root}/{path.name}")
        if (made := open_tokens(path)) is None:
            raise InputError(f"{path} could not be read back: check that disk, or set {self._setting} to another")
        return made

    def _tokenize(self, entry: _Entry, path: Path, bar: tqdm) -> None:
        contents: list[str | None] = []

        def documents() -> Iterator[Text | Written]:
            for source in entry.files:
                reader, start, size = FileReader(source, entry.settings), bar.n, size_of(source.file)
                for number, document in enumerate(self._documents(reader, entry.settings)):
                    yield document
                    if number % 64 == 63:
                        bar.update(max(start + min(reader.position, size) - bar.n, 0))
                bar.update(start + size - bar.n)
                contents.append(reader.contents())

        dtype = np.dtype("<i4") if entry.settings.has_conversations else dtype_for(self._tokenizer)
        with path.open("wb") as file:
            write_tokens(
                file, encode_all(documents(), self._tokenizer, not entry.settings.has_control_tokens), dtype, contents
            )
        for source, stamp in zip(entry.files, entry.stamps, strict=True):
            if stamp_of(source.file) != stamp:
                raise InputError(f"{source.file} changed while it was read: start again once it is complete")

    def _documents(self, reader: FileReader, settings: DataSet) -> Generator[Text | Written]:
        for place, document in reader:
            try:
                written = self._written(document, settings) if isinstance(document, Conversation) else document
            except (ValueError, RecursionError) as error:
                raise InputError(f"{reader.file}, {place}: {error}") from None
            yield written

    def _written(self, conversation: Conversation, settings: DataSet) -> Written:
        def check_size(size: int) -> None:
            if size > _LONGEST_CONVERSATION and settings.reading > 1:
                raise ValueError(
                    f"it has {size:,} characters, and a conversation may have {_LONGEST_CONVERSATION:,}; cut it"
                )

        check_size(sum(len(message["content"]) for message in conversation.messages))
        written = self._tokenizer.write(conversation, settings)
        for sequence in written.sequences:
            check_size(len(sequence.text))
            check_encodable(sequence.text, "the conversation")
        if settings.has_preferences and len(written.sequences) > 1:
            raise ValueError(
                "several answers follow its first difference, and the chat template writes an answer differently once "
                "others follow it; end the record with the first answer that differs"
            )
        rejected = conversation.rejected
        return written if rejected is None else written._replace(rejected=self._written(rejected, settings))

    def _download(self, entry: _Entry, path: Path) -> bool:
        if self._fs is None or not self._is_in_bucket(entry):
            return False
        with self._using_bucket():
            self._fs.get_file(f"{self._root}/{self._path(entry).name}", str(path))
        return open_tokens(path) is not None

    def _is_in_bucket(self, entry: _Entry) -> bool:
        if self._fs is None:
            return False
        with self._using_bucket():
            self._fs.invalidate_cache()
            return bool(self._fs.exists(f"{self._root}/{self._path(entry).name}"))

    @contextlib.contextmanager
    def _using_bucket(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file system has its own errors.
            raise InputError(
                f"{_SETTING} {self._url} could not be used ({error}): make sure that you may read and write there, "
                f"and that {self.folder} has room"
            ) from None

    def _path(self, entry: _Entry) -> Path:
        return self.folder / f"{entry.name}.tokens"

    def _entry(self, files: list[CorpusFile], settings: DataSet, bar: tqdm | None) -> _Entry | None:
        """Names an entry. The digest of its files is kept under their stamps, so that later runs read nothing.

        Without a progress bar it reads no file, and returns None if it would have to.
        """
        stamps, content = [stamp_of(each.file) for each in files], ""
        note = self.folder / f"{_digest(stamps)}.digest"
        if None not in stamps:
            with contextlib.suppress(OSError, ValueError):
                content = note.read_text()
            if all(isinstance(each.file, RemoteFile) for each in files):
                content = _digest(stamps)  # Every host gets the same stamps from a bucket, so none downloads the files.
        if not _DIGEST.fullmatch(content):
            if bar is None:
                return None
            content = _digest([_file_digest(each.file, bar) for each in files])
            with contextlib.suppress(OSError):  # A cache that is complete may be read-only.
                note.write_text(content)
        formats = [(each.kind, each.file.name.removeprefix(unpacked_name(each.file).name)) for each in files]
        return _Entry(_digest([[*self._how(settings), formats], content]), files, stamps, settings)

    def _how(self, settings: DataSet) -> list[object]:
        """Returns all that decides the tokens besides the files. Version 1 of the reading keeps its entries' names."""
        how = [CACHE_VERSION, self._tokenizer.fingerprint, list(settings.columns.items())]
        how += [] if settings.chat_template else ["without a template"]
        return how + [settings.reading, settings.control_tokens, settings.ignore_columns] * (settings.reading > 1)


def _process() -> tuple[int, int]:
    """Returns this process's rank, and the number of processes in the run."""
    from torch import distributed

    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def _progress(title: str, total: int | None, delay: float = 0) -> tqdm:
    interval, is_hidden = 0.1 if sys.stderr.isatty() else 10, _process()[0] > 0
    return tqdm(
        desc=title, total=total, unit="B", unit_scale=True, mininterval=interval, delay=delay, disable=is_hidden
    )


def _try_first(documents: Generator[object]) -> None:
    with contextlib.closing(documents):
        next(documents, None)


def _groups(files: list[CorpusFile]) -> Iterator[list[CorpusFile]]:
    group, size = list[CorpusFile](), 0
    for each in files:
        if group and size + size_of(each.file) > _ENTRY_BYTES:
            yield group
            group, size = [], 0
        group.append(each)
        size += size_of(each.file)
    if group:
        yield group


def _file_digest(file: File, bar: tqdm) -> str:
    digest = hashlib.sha256()
    with reading(file), file.open("rb") as stored:
        while block := stored.read(1 << 20):
            digest.update(block)
            bar.update(len(block))
    return digest.hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


class Hold:
    """Keeps some entries in the cache for as long as this object lives. A cache that is complete may be read-only."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self._folder, self._names = folder, set(names)
        self._path = folder / f"{uuid.uuid4().hex}.use"
        self._lock = filelock.FileLock(f"{self._path}.lock", thread_local=False)
        with contextlib.suppress(OSError):
            self._lock.acquire()
            self._path.write_text("\n".join(self._names))

    def prune(self, data_set: str, most_bytes: float) -> None:
        """Removes what the set's earlier files gave, what has long been unused, and the oldest entries past a size."""
        with contextlib.suppress(OSError):
            marker = self._folder / f"{data_set}.set"
            replaced = _names_in([marker]) - self._names
            marker.write_text("\n".join(self._names))
            replaced -= _names_in(self._folder.glob("*.set"))
            for name in self._names:
                (self._folder / f"{name}.tokens").touch()
            used = _names_in(path for path in self._folder.glob("*.use") if _is_held(path))
            files = [(path.stat(), path) for path in self._folder.iterdir() if _OWN.fullmatch(path.name)]
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
                if path.stem in used:
                    continue
                most_bytes -= status.st_size * (path.suffix == ".tokens" and path.stem not in replaced)
                is_spare = path.suffix == ".tokens" and (path.stem in replaced or most_bytes < 0)
                if is_spare or time.time() - status.st_mtime > UNUSED_SECONDS:
                    path.unlink(missing_ok=True)


def _names_in(lists: Iterable[Path]) -> set[str]:
    names: set[str] = set()
    for path in lists:
        with contextlib.suppress(FileNotFoundError):
            names.update(path.read_text().split())
    return names


def _is_held(path: Path) -> bool:
    """Removes the file if its run has ended."""
    try:
        with filelock.FileLock(f"{path}.lock", timeout=0):
            path.unlink(missing_ok=True)
    except filelock.Timeout:
        return True
    Path(f"{path}.lock").unlink(missing_ok=True)
    return False
