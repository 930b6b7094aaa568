"""Finding a sentence encoder's files, and making sure that they are only data."""

import fnmatch
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lerobot_like.errors import InputError, first_line
from lerobot_like.utils import heartbeat, hub
from lerobot_like.utils.files import check_nesting, read_json, read_text
from lerobot_like.utils.settings import user_path

EXAMPLE = "sentence-transformers/all-MiniLM-L6-v2"

# Settings, weights and vocabularies. The library is shown no other file, so neither Python code nor a pickle.
_WANTED = ["*.json", "*.safetensors", "*.txt", "*.model"]
_UNWANTED = ["*/*/*", ".*", "onnx/*", "openvino/*", "*adapter_*"]  # An adapter names another model to load.
_MODULES = ("Transformer", "StaticEmbedding", "Pooling", "Dense", "LayerNorm", "Dropout", "Normalize")
# The settings by which transformers would import code, or fetch files that are not these.
_FORBIDDEN_KEYS = ("auto_map", "quantization_config", "tokenizer_name_or_path", "gguf_file", "transformers_weights")
_KERNEL_KEYS = ("_implementation", "_implementation_internal", "use_kernels", "kernel_config")
_PLAIN_KERNELS = (None, False, "eager", "sdpa")


class EncoderFiles(NamedTuple):
    location: str  # Where the same revision is found again: OWNER/NAME@COMMIT, or an absolute path.
    paths: dict[str, Path]  # By their names inside the encoder's folder.
    digest: str


def find_encoder(name: str) -> EncoderFiles:
    """Return the files of a folder, or of a hub id with an optional @REVISION."""
    folder = user_path(name).absolute()
    location = str(folder)
    if not folder.is_dir():
        if not hub.is_repo_id(name):
            raise InputError(
                f"the language encoder {name} is neither a folder nor a hub id. Give one, such as {EXAMPLE}."
            )
        try:
            folder = hub.download(name, "model", _WANTED, _UNWANTED)
        except InputError as error:
            raise InputError(f"the language encoder {error}") from error
        location = f"{name.partition('@')[0]}@{folder.name}"
    found = {path.relative_to(folder).as_posix(): path for path in sorted([*folder.glob("*"), *folder.glob("*/*")])}
    paths = {each: path for each, path in found.items() if _matches(each, _WANTED) and path.is_file()}
    paths = {each: path for each, path in paths.items() if not _matches(each, _UNWANTED)}
    if not paths.keys() & {"modules.json", "config.json"}:
        raise InputError(f"{name} is not a language encoder: it has no modules.json or config.json. Try {EXAMPLE}.")
    if not any(each.endswith(".safetensors") for each in paths):
        raise InputError(
            f"the language encoder {name} has no .safetensors weights, and a pickle such as pytorch_model.bin is "
            "never loaded, since it can run code. Save it as safetensors, or use another."
        )
    if code := next(_requests_for_code(paths), None):
        raise InputError(
            f"the language encoder {name} needs code of its own, which is never run: {code}. Use one that "
            f"sentence-transformers loads without trust_remote_code, such as {EXAMPLE}."
        )
    return EncoderFiles(location, paths, _digest(paths))


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _digest(paths: dict[str, Path]) -> str:
    digest = hashlib.sha256()
    for name, path in paths.items():
        try:
            with path.open("rb") as file, heartbeat.keep_alive():
                digest.update(name.encode(errors="replace") + hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. Check the language encoder.") from error
    return digest.hexdigest()[:16]


def _requests_for_code(paths: dict[str, Path]) -> Iterator[str]:
    """Describe each setting that names a class, a kernel or a file outside the libraries and `paths`."""
    if "modules.json" in paths:
        for module in _read_modules(paths["modules.json"]):
            kind, subfolder = str(module.get("type")), Path(str(module.get("path")))
            if not kind.startswith("sentence_transformers.") or kind.rpartition(".")[2] not in _MODULES:
                yield f"modules.json names the class {kind}"
            if subfolder.is_absolute() or ".." in subfolder.parts:
                yield f"modules.json names the folder {subfolder}"
    for name, path in paths.items():
        if _matches(name, ["*config*.json", "*.index.json"]):
            for key, value in _settings_in(read_json(path)):
                if _asks_for_code(key, value):
                    yield f"{name} sets {key}"


def _asks_for_code(key: str, value: Any) -> bool:
    if key == "activation_function":  # A Dense module's is a class. A transformer's is a plain name.
        return "." in str(value) and not str(value).startswith("torch.nn.")
    if key == "weight_map" and isinstance(value, dict):
        return not all(str(file).endswith(".safetensors") for file in value.values())
    if key.endswith(_KERNEL_KEYS):
        return value not in _PLAIN_KERNELS
    return key in _FORBIDDEN_KEYS and bool(value)


def _read_modules(path: Path) -> list[dict[str, Any]]:
    try:
        modules = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}. Fix or restore it.") from error
    check_nesting(modules, str(path))
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise InputError(f"{path} must list the encoder's modules. Fix or restore it.")
    return modules


def _settings_in(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield key, value
        if isinstance(value, dict):
            yield from _settings_in(value)
