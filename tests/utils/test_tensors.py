import pytest
import torch

from lerobot_like import InputError
from lerobot_like.utils.tensors import read_tensors, write_tensors


def test_a_file_is_as_readable_as_its_folder(tmp_path):
    tmp_path.chmod(0o750)
    write_tensors(tmp_path / "file", {"weight": torch.arange(3)})
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640
    assert read_tensors(tmp_path / "file")["weight"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["truncated", "missing"])
def test_an_unreadable_file_is_an_input_error(tmp_path, name):
    (tmp_path / "truncated").write_bytes(b"\x40")
    with pytest.raises(InputError, match=f"cannot read .*{name}"):
        read_tensors(tmp_path / name)
