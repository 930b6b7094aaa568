import pytest

from lerobot_like.utils import checksums, files


@pytest.fixture
def folder(tmp_path):
    files.write_text(tmp_path / "first", "one")
    files.write_text(tmp_path / "sub/second", "two")
    checksums.write(tmp_path)
    return tmp_path


def test_an_intact_folder_and_one_without_a_manifest_pass(folder):
    assert checksums.damage(folder) is None
    assert checksums.damage(folder / "sub") is None


@pytest.mark.parametrize("name", ["first", "sub/second"])
def test_a_changed_or_missing_file_is_named(folder, name):
    (folder / name).write_text("six")
    assert checksums.damage(folder) == f"{folder / name} does not match its checksum"
    (folder / name).unlink()
    assert checksums.damage(folder) == f"{folder / name} is missing"


def test_a_single_file_can_be_verified(folder):
    (folder / "sub/second").write_text("six")
    assert checksums.damage(folder, only="first") is None
    assert "second" in checksums.damage(folder, only="sub/second")


@pytest.mark.parametrize(
    ("manifest", "problem"),
    [
        ('{"format_version": 1, "sha', "not valid JSON"),
        ('{"format_version": 1, "sha256": {}}', "lists no files"),
        ('{"format_version": 1, "sha256": {"../first": ""}}', "outside its folder"),
    ],
)
def test_a_bad_manifest_counts_as_damage(folder, manifest, problem):
    (folder / checksums.FILE).write_text(manifest)
    assert problem in checksums.damage(folder)
