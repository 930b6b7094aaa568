import io
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import InputError
from lerobot_like.utils import files


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_file_is_replaced_only_when_its_write_succeeds(tmp_path):
    path = tmp_path / "new folder" / "file"
    files.write_text(path, "old")
    with pytest.raises(ZeroDivisionError), files.atomic_file(path) as partial:
        partial.write_text("failed")
        raise ZeroDivisionError
    assert names(path.parent) == ["file"]
    with files.atomic_file(path) as partial:
        partial.write_text("new")
        assert path.read_text() == "old"
        assert files.finished_entries(path.parent) == [path]
    assert path.read_text() == "new"
    assert names(path.parent) == ["file"]


def test_content_is_flushed_to_disk_before_it_gets_its_name(tmp_path, monkeypatch):
    file, folder = tmp_path / "file", tmp_path / "folder"
    flushed = {}  # By inode, the entries that were visible at the time.

    def fsync(descriptor):
        flushed[os.fstat(descriptor).st_ino] = files.finished_entries(tmp_path)

    monkeypatch.setattr(os, "fsync", fsync)
    files.write_text(file, "text")
    assert flushed[file.stat().st_ino] == []
    with files.atomic_folder(folder) as partial:
        (partial / "inner").touch()
    assert flushed[(folder / "inner").stat().st_ino] == flushed[folder.stat().st_ino] == [file]
    assert folder in flushed[tmp_path.stat().st_ino]


def test_a_folder_appears_complete_or_not_at_all(tmp_path):
    folder = tmp_path / "folder"
    with pytest.raises(ZeroDivisionError), files.atomic_folder(folder) as partial:
        (partial / "failed").touch()
        raise ZeroDivisionError
    assert names(tmp_path) == []
    with files.atomic_folder(folder) as partial:
        (partial / "file").touch()
        assert not folder.exists()
    assert (names(tmp_path), names(folder)) == (["folder"], ["file"])
    files.remove_atomically(folder)
    assert names(tmp_path) == []


def test_an_existing_empty_folder_is_filled_in_place_with_the_seal_last(tmp_path, monkeypatch):
    inode = tmp_path.stat().st_ino
    moved = []
    rename = type(tmp_path).rename
    monkeypatch.setattr(type(tmp_path), "rename", lambda path, target: moved.append(path.name) or rename(path, target))
    with files.atomic_folder(tmp_path, seal="d") as partial:
        for name in "abcdefgh":
            (partial / name).touch()
    assert names(tmp_path) == list("abcdefgh")
    assert tmp_path.stat().st_ino == inode
    assert moved[-1] == "d"


@pytest.mark.parametrize("existed", [False, True])
def test_a_folder_that_another_writer_fills_first_is_not_overwritten(tmp_path, existed):
    folder = tmp_path / "folder"
    if existed:
        folder.mkdir()
    with pytest.raises(FileExistsError), files.atomic_folder(folder) as partial:
        (partial / "file").write_text("ours")
        files.write_text(folder / "file", "theirs")
    assert names(folder) == ["file"]
    assert (folder / "file").read_text() == "theirs"


def test_only_abandoned_partial_folders_of_this_host_are_cleaned_up(tmp_path):
    with files.atomic_folder(tmp_path / "first") as in_use:
        abandoned = in_use.with_name(in_use.name.replace("first", "abandoned"))
        just_created = in_use.with_name(in_use.name.replace("first", "just_created"))
        other_hosts = tmp_path / f".other.00000000-elsewhere{files.PARTIAL_SUFFIX}"
        for path in abandoned, just_created, other_hosts:
            path.mkdir()
        for path in in_use, abandoned, other_hosts:
            os.utime(path, (0, 0))
        os.utime(just_created, (2**32, 2**32))  # In the future, so that a slow machine cannot age it.
        with files.atomic_folder(tmp_path / "second"):
            pass
        assert names(tmp_path) == sorted([in_use.name, just_created.name, other_hosts.name, "second"])


def test_a_folder_under_a_file_is_rejected_before_any_work(tmp_path):
    files.check_can_create(tmp_path / "a/b", "--output_dir")
    (tmp_path / "a").touch()
    with pytest.raises(InputError, match=r"is not a folder\. Choose another --output_dir"):
        files.check_can_create(tmp_path / "a/b", "--output_dir")


@given(st.text("a\né€🤖"), st.booleans())
def test_text_is_read_up_to_exactly_the_size_limit(text, has_bom):
    content = text.encode("utf-8-sig" if has_bom else "utf-8")
    assert files.read_limited(io.BytesIO(content), "file", len(content)) == text
    with pytest.raises(InputError, match="larger than"):
        files.read_limited(io.BytesIO(content + b" "), "file", len(content))


@given(st.lists(st.sampled_from([list, dict]), max_size=2 * files.MAX_DEPTH))
def test_nesting_is_limited_for_any_mix_of_lists_and_dicts(containers):
    content = {}
    for container in containers:
        content = [0, content] if container is list else {"key": content}
    if len(containers) < files.MAX_DEPTH:
        files.check_nesting(content, "file")
    else:
        with pytest.raises(InputError, match="nested more than"):
            files.check_nesting(content, "file")


def test_values_are_counted_as_if_aliases_were_expanded():
    row = [0] * 2000
    files.check_nesting([row] * 100, "file")
    with pytest.raises(InputError, match="more than 2,000,000 values"):
        files.check_nesting([row] * 1000, "file")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xff", "not UTF-8"),
        (b"{", "not valid JSON"),
        (b"[]", "must hold a JSON object"),
        (b"{}", "not written by lerobot_like"),
        (b'{"format_version": 3}', "Upgrade lerobot_like"),
    ],
)
def test_a_bad_file_is_rejected_with_its_cause(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        files.read_versioned(tmp_path / "file", 2)


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_version_up_to_the_current_one_is_read(tmp_path, version):
    (tmp_path / "file").write_text(json.dumps({"format_version": version, "key": 1}))
    assert files.read_versioned(tmp_path / "file", 2) == {"key": 1}
