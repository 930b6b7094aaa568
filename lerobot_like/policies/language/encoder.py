"""Turning sentences into embeddings. The encoder is imported and loaded only for those that are not cached."""

import functools
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_like.errors import InputError, first_line, require_extra
from lerobot_like.policies.language.cache import EmbeddingCache
from lerobot_like.policies.language.config import MAX_EMBEDDING_DIM, Language
from lerobot_like.policies.language.encoder_files import EncoderFiles, find_encoder
from lerobot_like.utils import console, heartbeat, process_state
from lerobot_like.utils.settings import user_path

_PROBE = "pick up the cube"
_BATCH_SIZE, _SENTENCES_PER_WRITE = 16, 256


def pin_encoder(name: str) -> Language:
    """Return the revision that `name` has now, once it has shown that it encodes a sentence."""
    files = find_encoder(name)
    dim = _embed([_PROBE], name, files.digest).shape[1]
    if dim > MAX_EMBEDDING_DIM:
        raise InputError(f"{name} gives {dim} dimensions, and the limit is {MAX_EMBEDDING_DIM}. Use a smaller encoder.")
    return Language(name, files.location, files.digest, dim)


def embed(sentences: Sequence[str], language: Language, name: str | None = None) -> np.ndarray:
    """Return (len(sentences), dim), from the pinned revision. `name` may say where a copy of it is."""
    name = name or language.name
    is_elsewhere = name != language.name or (user_path(name).is_dir() and not Path(language.location).is_dir())
    embeddings = _embed(sentences, name if is_elsewhere else language.location, language.digest)
    if embeddings.shape[1] != language.dim:
        raise InputError(f"the policy takes {language.dim} dimensions, but {name} gives {embeddings.shape[1]}.")
    return embeddings


def _embed(sentences: Sequence[str], location: str, digest: str) -> np.ndarray:
    cache = EmbeddingCache(digest)
    with cache.locked():
        found = cache.read(sentences)
        missing = [sentence for sentence in dict.fromkeys(sentences) if sentence not in found]
        if missing:
            with heartbeat.activity("loading the language encoder", heartbeat.Liveness.WORK):
                model = _load(location, digest)
            with console.Progress("encoding the tasks", len(missing), "sentences") as progress:
                for encoded in _encode(model, missing, location):
                    cache.write(encoded)
                    found |= encoded
                    progress.advance(len(encoded))
    return np.stack([found[sentence] for sentence in sentences])


def _encode(model: Any, sentences: list[str], location: str) -> Iterator[dict[str, np.ndarray]]:
    """Every batch is full and has no padding, so a sentence's rounding does not depend on which others are encoded."""
    by_length = defaultdict(list)
    with _encoding(location):
        for sentence in sentences:
            by_length[len(model.tokenizer.encode(sentence))].append(sentence)
    for group in by_length.values():
        for start in range(0, len(group), _SENTENCES_PER_WRITE):
            part = group[start : start + _SENTENCES_PER_WRITE]
            filled = part + part[:1] * (-len(part) % _BATCH_SIZE)
            with _encoding(location):
                vectors = model.encode(filled, batch_size=_BATCH_SIZE, show_progress_bar=False)
            if not np.isfinite(vectors).all():
                raise InputError(f"{location} gives embeddings that are NaN or infinite. Use another encoder.")
            yield dict(zip(part, np.asarray(vectors, np.float32), strict=False))


@contextmanager
def _encoding(location: str) -> Iterator[None]:
    try:
        # After tokenizing on several threads, the tokenizer would print a warning in each forked worker.
        with process_state.default_variables({"TOKENIZERS_PARALLELISM": "false"}), heartbeat.keep_alive():
            yield
    except Exception as error:  # A model that loads need not be one of text.
        raise InputError(f"{location} cannot encode sentences: {first_line(error)}. Use another encoder.") from error


@functools.lru_cache(maxsize=1)
def _load(location: str, digest: str) -> Any:
    require_extra("language", "sentence_transformers", "encoding a sentence")
    files = find_encoder(location)
    if files.digest != digest:
        raise InputError(
            f"the language encoder {location} is not the revision that the policy was trained with: its files have "
            f"the digest {files.digest}, not {digest}. Restore them, or name a copy with --policy.language_encoder."
        )
    with process_state.all_restored(), _linked(files) as folder, _without_bars():
        from sentence_transformers import SentenceTransformer

        options = {"trust_remote_code": False, "local_files_only": True, "model_kwargs": {"use_safetensors": True}}
        try:
            return SentenceTransformer(folder, device="cpu", **options).float().eval()  # type: ignore[arg-type]
        except Exception as error:  # The libraries raise many types, which differ between their versions.
            reason = first_line(error).replace(folder, location)
            raise InputError(f"cannot load the language encoder {location}: {reason}. Check its files.") from error


@contextmanager
def _linked(files: EncoderFiles) -> Iterator[str]:
    """Yield a folder that has the checked files and nothing else."""
    with tempfile.TemporaryDirectory() as folder:
        for name, path in files.paths.items():
            link = Path(folder, name)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(path)
        yield folder


@contextmanager
def _without_bars() -> Iterator[None]:
    from transformers.utils import logging

    were_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_on:
            logging.enable_progress_bar()
