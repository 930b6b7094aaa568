"""Building columns in every format, joining datasets by name, and leaving nothing out in silence."""

import shlex

import h5py
import numpy as np
import pytest
import zarr

from lerobot_like import InputError, load_dataset
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.layout import flag
from lerobot_like.datasets.source import Source
from lerobot_like.datasets.stream import Stream
from lerobot_like.scripts.common.flags import parse_flags
from lerobot_like.utils.settings import build
from tests import handmade
from tests.helpers import contents, read_json, refusal, run_here, toy_flags
from tests.named_data import JOINTS, STATE, joint_values, noise, write_joints, write_named


def read(roots, key, rename_map=None, **settings):
    roots = list(map(str, roots)) if isinstance(roots, list) else str(roots)
    source = Source(DatasetConfig(root=roots, **settings), rename_map)
    dataset = (Stream if source.config.streaming else Dataset)(source, source.episodes)
    rows = np.arange(len(dataset))
    if isinstance(dataset, Stream):
        dataset.hold(rows, {key: None})
    return dataset.read(rows, {key: None})[key].numpy()


@pytest.mark.parametrize("name", ["v2 images", "v3 images", "hdf5", "zarr", "zip"])
def test_every_format_builds_the_same_columns_streamed_or_not(tmp_path, name):
    root = handmade.LOSSLESS[name](tmp_path / "data")
    before = contents(tmp_path)
    columns = {STATE: [f"{STATE}[1:]", "action[-1]"], "action": f"{STATE}[0]"}
    for streaming in False, True:
        assert read(root, STATE, columns=columns, streaming=streaming).tolist() == [[n / 2, 7, -n] for n in range(24)]
        assert read(root, "action", columns=columns, streaming=streaming).tolist() == [[n] for n in range(24)]
    assert contents(tmp_path) == before


def test_hdf5_may_have_its_action_in_parts_and_its_state_as_a_matrix(tmp_path, capsys):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["observations/qpos"], file["action/arm"], file["action/hand"] = noise(2, 7), noise(6), noise()
        file["observations/depth"] = noise(40, 40)
    built = read(tmp_path, "action", columns={"action": ["action.arm", "action.hand"]})
    np.testing.assert_array_equal(built, np.column_stack([noise(6), noise()]))
    assert "observation.depth" in capsys.readouterr().err
    np.testing.assert_array_equal(read(tmp_path, STATE), noise(2, 7))


def test_a_zarr_array_that_is_left_out_is_named(tmp_path, capsys):
    root = handmade.replay_buffer(tmp_path / "data")
    zarr.open_group(root, mode="a").create_array("data/range", data=noise(8, 8, 1))
    load_dataset(root)
    assert "data/range has shape (8, 8, 1)" in capsys.readouterr().err


def test_a_part_may_go_by_its_name_before_or_after_renaming(tmp_path):
    root = write_named(tmp_path, {"joints": noise(3), "action": noise(2)})
    columns = {STATE: ["joints[0]", f"{STATE}[2]"]}
    np.testing.assert_array_equal(read(root, STATE, {"joints": STATE}, columns=columns), noise(3)[:, [0, 2]])


@pytest.mark.parametrize("streaming", [False, True])
def test_datasets_are_joined_by_name(tmp_path, capsys, streaming):
    roots = [write_joints(tmp_path / "unnamed", JOINTS, declared=False), write_joints(tmp_path / "one", JOINTS)]
    roots.append(write_joints(tmp_path / "two", ["grip", "pan", "lift"]))
    expected = np.tile(joint_values(JOINTS), (3, 1))
    np.testing.assert_array_equal(read(roots, "action", streaming=streaming), expected)
    warnings = capsys.readouterr().err
    assert "two has the dimensions of action in another order" in warnings and "joined by position" in warnings
    sliced = read(roots, STATE, streaming=streaming, columns={STATE: f"{STATE}[:2]"})
    np.testing.assert_array_equal(sliced, expected[:, :2])


def test_datasets_with_other_joints_are_refused_until_the_shared_ones_are_selected(tmp_path):
    one = write_joints(tmp_path / "one", JOINTS)
    shared = {key: f"{key}[pan,grip]" for key in (STATE, "action")}
    for names, message in (["grip", "pan", "roll"], "neither by name"), (["roll", "grip", "lift", "pan"], "size"):
        roots = [one, write_joints(tmp_path / names[0], names)]
        with pytest.raises(InputError, match=f"{message}.*--dataset.columns"):
            read(roots, "action")
        expected = np.tile(joint_values(["pan", "grip"]), (2, 1))
        np.testing.assert_array_equal(read(roots, "action", columns=shared), expected)
    with pytest.raises(InputError, match=r"no dimension is named 'lift'.*named grip, pan, roll"):
        read([one, tmp_path / "grip"], "action", columns=shared | {"action": "action[lift]"})


def test_a_dataset_that_has_the_whole_action_joins_one_that_has_its_parts(tmp_path):
    parts = {STATE: joint_values(JOINTS), "arm": joint_values(JOINTS[:2]), "hand": joint_values(JOINTS[2:])}
    roots = [write_named(tmp_path / "parts", parts, {STATE: JOINTS, "arm": JOINTS[:2], "hand": JOINTS[2:]})]
    roots.append(write_joints(tmp_path / "whole", JOINTS[::-1]))
    joined = read(roots, "action", columns={"action": ["arm", "hand"]})
    np.testing.assert_array_equal(joined, np.tile(joint_values(JOINTS), (2, 1)))


def test_two_keys_of_one_dataset_are_not_renamed_to_one(tmp_path, capsys):
    root = write_named(tmp_path / "both", {STATE: noise(3), "arm": noise(2), "hand": noise(1)})
    renaming = {"arm": "action", "hand": "action"}
    with pytest.raises(InputError, match=r"arm and hand.*--dataset.columns='\{action: \[arm, hand\]\}'"):
        read(root, "action", renaming)
    roots = [write_named(tmp_path / key, {STATE: noise(3), key: noise(2)}) for key in renaming]
    assert read(roots, "action", renaming).shape == (48, 2) and not capsys.readouterr().err
    read(root, STATE, {"arm": STATE})
    assert f"the {STATE} of {root} is not used" in capsys.readouterr().err
    cameras = write_named(tmp_path / "cameras", cameras=dict.fromkeys("ab", ("yuv420p", {})))
    with pytest.raises(InputError, match=r"a and b.*Give each its own"):
        read(cameras, "action", {"a": "top", "b": "top"})


@pytest.mark.parametrize(
    ("pix_fmt", "declared", "is_depth"),
    [
        ("yuv420p", {"info": {"is_depth_map": True}}, True),
        ("yuv420p", {"video_info": {"video.is_depth_map": True}}, True),
        ("gray12le", {}, True),
        ("gray", {"info": {"is_depth_map": False, "video.pix_fmt": "gray"}}, False),
    ],
)
def test_a_depth_video_is_left_out_however_it_is_marked(tmp_path, capsys, pix_fmt, declared, is_depth):
    dataset = load_dataset(write_named(tmp_path, cameras={"range": (pix_fmt, declared)}))
    assert ("range" not in dataset.keys) == ("is a depth map, so it is left out" in capsys.readouterr().err) == is_depth


def test_convert_and_inspect_build_columns_with_their_names(tmp_path):
    roots = f"[{write_joints(tmp_path / 'one', JOINTS)},{write_joints(tmp_path / 'two', JOINTS[::-1])}]"
    flags = f"--dataset.root={roots}", flag({"action": ["action[grip]", "action[0]"]})
    flags = shlex.split(" ".join(flags))
    assert run_here("convert", *flags, f"--output_dir={tmp_path}/out") == 0
    np.testing.assert_array_equal(read(tmp_path / "out", "action"), np.tile(joint_values(["grip", "pan"]), (2, 1)))
    assert read_json(tmp_path / "out/meta/info.json")["features"]["action"]["names"] == ["grip", "pan"]
    assert run_here("inspect", *flags, f"--output_dir={tmp_path}/seen") == 0
    assert read_json(tmp_path / "seen/inspect.json")["features"]["action"]["mean"] == pytest.approx([30, 10])


@pytest.mark.parametrize("verb", ["train", "convert", "inspect"])
def test_wrong_columns_exit_2_before_anything_is_written(tmp_path, capsys, verb):
    root, out = write_joints(tmp_path / "data", JOINTS), tmp_path / "out"
    flags = toy_flags(root, out) if verb == "train" else [f"--dataset.root={root}", f"--output_dir={out}"]
    for columns, message in {
        '{action: ["action[0:9]"]}': "0 to 2, or the slice [0:3]",
        '{action: ["action[elbow]"]}': "named pan, lift, grip",
        "{action: [arm]}": "It has observation.state (3), action (3)",
        "{action: []}": "from nothing",
        "{state: [action]}": "It builds action, observation.state",
        "{next.reward: [action]}": "Select one",
    }.items():
        assert message in refusal(capsys, verb, *flags, f"--dataset.columns={columns}")
    assert not out.exists()


def test_an_offered_flag_means_the_same_after_the_shell():
    columns = {"action": ["it's [odd]", "state[0:2]", "手", "a.b"]}
    assert build(DatasetConfig, parse_flags(shlex.split(flag(columns)))["dataset"]).columns == columns
