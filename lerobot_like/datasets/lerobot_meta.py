"""What a LeRobot dataset's metadata says, and warnings where its files say otherwise. The files always win."""

from collections.abc import Iterable, Mapping
from typing import Any

from lerobot_like.datasets.reader import Reader
from lerobot_like.datasets.store import Store
from lerobot_like.datasets.tables import Table
from lerobot_like.features import BOOKKEEPING, Arrays

INFO = "meta/info.json"

_CODEC_NAMES = {"libsvtav1": "av1", "av01": "av1", "libx264": "h264", "avc1": "h264", "mp4v": "mpeg4", "h265": "hevc"}


def read_tasks(store: Store, of_episodes: Iterable[Any]) -> dict[int, str]:
    """From their own file, or else from the list of episodes."""
    files, rows = store.files("meta"), []
    if "meta/tasks.parquet" in files:
        table = Table(store, "meta/tasks.parquet")
        rows = table.read(table.schema.names).to_pylist()
    elif "meta/tasks.jsonl" in files:
        rows = store.read_json("meta/tasks.jsonl")
    else:
        firsts = [each[0] if isinstance(each, list) else each for each in of_episodes if each]
        rows = [{"task": text} for text in dict.fromkeys(firsts)]
    return {
        int(row.get("task_index", n)): str(row.get("task", row.get("__index_level_0__", "")))
        for n, row in enumerate(rows)
    }


def column_names(declared: Mapping[str, Any]) -> dict[str, list[str]]:
    """They may come as a list, as nested lists or in a dict."""

    def flat(names: Any) -> list[str]:
        if isinstance(names, dict):
            is_numbered = all(isinstance(value, int) for value in names.values())
            names = sorted(names, key=names.__getitem__) if is_numbered else list(names.values())
        return [name for each in names for name in flat(each)] if isinstance(names, list) else [str(names)]

    return {key: flat(entry["names"]) for key, entry in declared.items() if entry.get("names")}


def video_info(entry: Mapping[str, Any]) -> dict[str, Any]:
    info = entry.get("info") or entry.get("video_info")
    return info if isinstance(info, dict) else {}


def check_info(reader: Reader, info: Mapping[str, Any], stated_lengths: Mapping[int, int]) -> None:
    where, label = reader.store.where(INFO), str(info.get("codebase_version"))
    if label[:2] != reader.format.removeprefix("LeRobot ")[:2]:
        reader.note("version", f"{where} says {label}, but the files are laid out as {reader.format}, and are read so.")
    counted = {"total_episodes": len(reader.episodes), "total_tasks": len(reader.tasks)}
    if stated_lengths.keys() == set(reader.episodes):
        counted["total_frames"] = sum(stated_lengths.values())
    wrong = [
        f"{name} is {info[name]}, not {count}" for name, count in counted.items() if info.get(name, count) != count
    ]
    if info.get("splits") not in (None, {}, {"train": f"0:{len(reader.episodes)}"}):
        wrong.append(f"splits is {info['splits']}")
    if wrong:
        reader.note("totals", f"in {where}, {' and '.join(wrong)}. Totals and splits are not used: all episodes are.")
    if not {"meta/stats.json", "meta/episodes_stats.jsonl"} & set(reader.store.files("meta")):
        reader.note("statistics", f"{reader.store.name} has no statistics. They are computed from its files.")


def check_columns(reader: Reader, declared: Mapping[str, Any], columns: Arrays, table: Table) -> None:
    where, names = reader.store.where(table.file), table.schema.names
    if absent := [key for key in BOOKKEEPING if key not in names]:
        reader.note("bookkeeping", f"{where} has no {', '.join(absent)}. That is filled in.")
    if extra := [key for key in columns if key not in declared and key not in BOOKKEEPING]:
        reader.note(
            "undeclared", f"{where} has columns that {INFO} does not declare: {', '.join(extra)}. They are read."
        )
    for key, entry in declared.items():
        if key in columns:
            stored = columns[key].dtype.name, list(columns[key].shape[1:] or [1])
            if stored != (entry.get("dtype"), entry.get("shape")):
                stated = f"{entry.get('dtype')} {entry.get('shape')}"
                reader.note("types", f"{key} in {where} is {stored[0]} {stored[1]}, though {INFO} says {stated}.")
        elif key not in (*names, *BOOKKEEPING) and entry.get("dtype") not in ("video", "image"):
            reader.note("absent columns", f"{where} has no {key}, though {INFO} declares it.")


def check_shape(reader: Reader, key: str, entry: Mapping[str, Any], shape: tuple[int, ...]) -> None:
    if entry.get("shape") not in (None, list(shape), [shape[2], *shape[:2]]):
        reader.note(
            "sizes", f"{key} in {reader.store.name} is {shape[0]}x{shape[1]}, though {INFO} says {entry['shape']}."
        )


def check_codec(reader: Reader, key: str, entry: Mapping[str, Any], codec: str) -> None:
    stated = str(video_info(entry).get("video.codec", codec))
    if _CODEC_NAMES.get(stated, stated) != codec:
        reader.note("codec", f"{key} in {reader.store.name} is {codec}, though {INFO} says {stated}. It is read so.")
