"""Parsing a LeRobot dataset's metadata, and warning where the files disagree with it. The files take precedence."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from lerobot_like.datasets.formats.reader import Reader
from lerobot_like.datasets.io.tables import Table
from lerobot_like.errors import InputError
from lerobot_like.features import BOOKKEEPING, Arrays

INFO = "meta/info.json"

_CODEC_NAMES = {"libsvtav1": "av1", "av01": "av1", "libx264": "h264", "avc1": "h264", "mp4v": "mpeg4", "h265": "hevc"}


def read_tasks(reader: Reader, episode_tasks: Iterable[Any]) -> dict[int, str]:
    """Return each task's text by index, from the tasks file or, if there is none, from the episodes' own tasks."""
    store = reader.store
    files = store.files("meta")
    if "meta/tasks.parquet" in files:
        table = Table(store, "meta/tasks.parquet")
        stored = table.read(table.schema.names).to_pylist()
        rows = {f"row {number} of {store.where(table.file)}": row for number, row in enumerate(stored)}
    elif "meta/tasks.jsonl" in files:
        rows = store.read_json_lines("meta/tasks.jsonl")
    else:
        return dict(enumerate(dict.fromkeys(str(first_task(tasks)) for tasks in episode_tasks if tasks)))
    texts: dict[int, str] = {}
    for position, (where, row) in enumerate(rows.items()):
        index = integer_entry(row, "task_index", where) if "task_index" in row else position
        stored_text = row.get("task", row.get("__index_level_0__"))
        if stored_text is None:
            reader.note("tasks without text", f"{where} has no `task`, so task {index} has no text.")
        text = "" if stored_text is None else str(stored_text)
        if texts.get(index, text) != text:
            reader.note("repeated tasks", f"{where} gives task {index} a second text, which replaces {texts[index]!r}.")
        texts[index] = text
    return texts


def integer_entry(row: Mapping[str, Any], name: str, where: str) -> int:
    """Return a count or an index from a row of the metadata, which `where` locates."""
    value = row.get(name)
    if match := re.fullmatch(r"\s*(-?\d{1,18})(\.0*)?\s*", str(value)):
        return int(match[1])
    found = f"no {name}" if value is None else f"the {name} {str(value)[:40]!r}, which is not a whole number"
    raise InputError(f"{where} has {found}. Fix or restore it.")


def first_task(tasks: Any) -> Any:
    """Return the first of an episode's `tasks`, which some datasets store as a single string."""
    return tasks[0] if isinstance(tasks, list) else tasks


def column_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the names of each feature's dimensions, such as its joints."""
    return {key: _flatten_names(feature["names"]) for key, feature in features.items() if feature.get("names")}


def _flatten_names(names: Any) -> list[str]:
    """Accept a list, nested lists, a dict of lists, or a dict from name to index."""
    if isinstance(names, dict):
        maps_to_indices = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if maps_to_indices else list(names.values())
    if isinstance(names, list):
        return [name for item in names for name in _flatten_names(item)]
    return [str(names)]


def is_visual(feature: Mapping[str, Any]) -> bool:
    return feature.get("dtype") in ("image", "video")


def video_info(feature: Mapping[str, Any]) -> dict[str, Any]:
    info = feature.get("info") or feature.get("video_info")
    return info if isinstance(info, dict) else {}


def is_declared_depth(feature: Mapping[str, Any]) -> bool:
    """LeRobot has marked depth maps in several ways."""
    places = [
        place for place in (feature, feature.get("info"), feature.get("video_info")) if isinstance(place, Mapping)
    ]
    is_marked = any(place.get(name) for place in places for name in ("is_depth_map", "video.is_depth_map"))
    return is_marked or is_depth_format(str(video_info(feature).get("video.pix_fmt")))


def is_depth_format(pix_fmt: str) -> bool:
    """Return whether a video has one channel of more than 8 bits. With 8, it is a monochrome camera."""
    return pix_fmt.startswith("gray") and pix_fmt not in ("gray", "gray8")


def check_info(reader: Reader, info: Mapping[str, Any], declared_lengths: Mapping[int, int]) -> None:
    where = reader.store.where(INFO)
    version = str(info.get("codebase_version"))
    if version[:2] != reader.format.removeprefix("LeRobot ")[:2]:
        reader.note("version", f"{where} says {version}, but the files are laid out as {reader.format}, which is used.")
    totals = {"total_episodes": len(reader.episodes), "total_tasks": len(reader.tasks)}
    if declared_lengths.keys() == set(reader.episodes):
        totals["total_frames"] = sum(declared_lengths.values())
    wrong = [
        f"{name} is {info[name]}, not {total}"
        for name, total in totals.items()
        if info.get(name, total) not in (total, str(total))
    ]
    if info.get("splits") not in (None, {}, {"train": f"0:{len(reader.episodes)}"}):
        wrong.append(f"splits is {info['splits']}")
    if wrong:
        reader.note("totals", f"in {where}, {' and '.join(wrong)}. Totals and splits are ignored: all episodes count.")
    if not {"meta/stats.json", "meta/episodes_stats.jsonl"} & set(reader.store.files("meta")):
        reader.note("statistics", f"{reader.store.name} has no statistics. They are computed from its files.")


def check_columns(reader: Reader, features: Mapping[str, Any], columns: Arrays, table: Table) -> None:
    where = reader.store.where(table.file)
    stored_keys = table.schema.names
    if absent := [key for key in BOOKKEEPING if key not in stored_keys]:
        reader.note("bookkeeping", f"{where} has no {', '.join(absent)}. The values are filled in.")
    if extra := [key for key in columns if key not in features and key not in BOOKKEEPING]:
        reader.note(
            "undeclared", f"{where} has columns that {INFO} does not declare: {', '.join(extra)}. They are read anyway."
        )
    for key, feature in features.items():
        if key in columns:
            dtype = columns[key].dtype.name
            shape = list(columns[key].shape[1:] or [1])
            if dtype != feature.get("dtype") or shape != feature.get("shape"):
                declared = f"{feature.get('dtype')} {feature.get('shape')}"
                reader.note("types", f"{key} in {where} is {dtype} {shape}, though {INFO} says {declared}.")
        elif key not in (*stored_keys, *BOOKKEEPING) and not is_visual(feature):
            reader.note("absent columns", f"{where} has no {key}, though {INFO} declares it.")


def check_shape(reader: Reader, key: str, feature: Mapping[str, Any], shape: tuple[int, ...]) -> None:
    height, width, channels = shape
    if feature.get("shape") not in (None, [height, width, channels], [channels, height, width]):
        reader.note(
            "sizes", f"{key} in {reader.store.name} is {height}x{width}, though {INFO} says {feature['shape']}."
        )


def check_codec(reader: Reader, key: str, feature: Mapping[str, Any], codec: str) -> None:
    declared = str(video_info(feature).get("video.codec", codec))
    if _CODEC_NAMES.get(declared, declared) != codec:
        reader.note("codec", f"{key} in {reader.store.name} is {codec}, though {INFO} says {declared}.")
