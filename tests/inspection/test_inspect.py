"""`inspect` as a command: its verdict on each format, the flag that it ends with, and its page."""

import base64
import hashlib
import re
import shutil
import sys
from html.parser import HTMLParser

import h5py
import numpy as np
import pytest
import zarr

from benchmarks.inspect.planting import ACTION, CAMERA, STATE
from benchmarks.inspect.writing import write_v2, write_v3
from lerobot_like.inspection import page, plots
from tests import handmade
from tests.helpers import read_json, refusal, run_apart, run_here
from tests.inspection.recordings import FPS, recording


def inspect(root, out, *flags):
    assert run_here("inspect", f"--dataset.root={root}", f"--output_dir={out}", *flags) == 0
    return read_json(out / "inspect.json")


def suspects(summary):
    return {each["episode"]: each["reason"] for each in summary["suspect_episodes"]}


def write_hdf5(root, episodes, fps):
    root.mkdir()
    for index, episode in enumerate(episodes):
        with h5py.File(root / f"episode_{index}.hdf5", "w") as file:
            file["observations/qpos"], file["action"] = episode[STATE], episode[ACTION]
            file["observations/images/camera"] = episode[CAMERA]


def write_zarr(root, episodes, fps):
    group = zarr.open_group(root, mode="w", zarr_format=2)
    group.create_array("meta/episode_ends", data=np.cumsum([len(episode[ACTION]) for episode in episodes]))
    for name, key in ("state", STATE), ("action", ACTION), ("camera", CAMERA):
        group.create_array(f"data/{name}", data=np.concatenate([episode[key] for episode in episodes]))


def faulty_recording():
    episodes = recording(7, camera=True)
    episodes[1][ACTION][40:] = episodes[1][ACTION][40]
    episodes[2][CAMERA][30:60] = episodes[2][CAMERA][30]
    episodes[5] = episodes[3]
    return episodes


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_v2, write_hdf5, write_zarr])
def test_it_ends_with_the_flag_that_leaves_the_suspects_out(tmp_path, capsys, write):
    write(tmp_path / "data", faulty_recording(), FPS)
    rate = [] if write is write_v2 else [f"--dataset.fps={FPS}"]
    summary = inspect(tmp_path / "data", tmp_path / "out", *rate)
    printed = capsys.readouterr().out
    assert list(suspects(summary)) == [1, 2, 5] and summary["sound_episodes"] == [0, 3, 4, 6]
    assert f"episode 2: {CAMERA} is stuck in frames 30 to 59" in printed and "problems: none" not in printed
    flag = printed.splitlines()[-1]
    assert flag == "--dataset.exclude_episodes=[1-2,5]"
    assert suspects(inspect(tmp_path / "data", tmp_path / "again", *rate, flag)) == {}


def test_the_flag_keeps_what_was_excluded_and_adds_what_cannot_be_read(tmp_path, capsys):
    write_v2(tmp_path / "data", recording(6), FPS)
    (tmp_path / "data/data/chunk-000/episode_000004.parquet").write_bytes(b"not a table")
    summary = inspect(tmp_path / "data", tmp_path / "out", "--dataset.exclude_episodes=[0-1]")
    assert "episode_000004.parquet" in suspects(summary)[4]
    assert capsys.readouterr().out.splitlines()[-1] == "--dataset.exclude_episodes=[0-1,4]"


@pytest.mark.slow
def test_the_page_is_offline_marks_the_suspects_and_keeps_text_as_text(tmp_path):
    task, names = "</td><script>alert(1)</script> 拿 {{ 7 * 7 }}", ["<b>&amp;", '"><img src=x>', "wrist", "gripper"]
    write_v2(tmp_path / "data", faulty_recording(), FPS, task, names)
    inspect(tmp_path / "data", tmp_path / "out")
    parsed = Page(tmp_path / "out/inspect.html")
    assert len(parsed.all("tr")) == 1 + 7 and len(parsed.all("svg")) == 7 * 4 and len(parsed.all("img")) >= 7 * 6
    assert {task, *names} <= set(parsed.texts)
    assert len(parsed.all("rect")) == 2 * 4  # The frozen action and the stuck camera, on each joint's chart.
    addresses = [each[name] for _, each in parsed.tags for name in ("src", "href") if name in each]
    assert all(address.startswith(("data:", "#")) for address in addresses)
    (script,) = re.findall("<script>(.*?)</script>", (tmp_path / "out/inspect.html").read_text(), re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert any(f"script-src 'sha256-{digest}'" in each.get("content", "") for each in parsed.all("meta"))


def test_a_full_page_plots_each_kind_of_suspect_and_some_of_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_PLOT_BYTES", 120_000)
    episodes = recording(60)
    for episode in episodes[:20]:
        episode[STATE][30:] = episode[STATE][30]
    episodes[58] = episodes[57]
    write_v3(tmp_path / "data", episodes, FPS, per_file=25)
    assert list(suspects(inspect(tmp_path / "data", tmp_path / "out"))) == [*range(20), 58]
    parsed = Page(tmp_path / "out/inspect.html")
    plotted = {int(link["href"].removeprefix("#episode-")) for link in parsed.all("a")}
    assert 58 in plotted and plotted & set(range(20)) and plotted & set(range(20, 58))
    assert len(parsed.all("tr")) == 1 + 60 and (tmp_path / "out/inspect.html").stat().st_size < 160_000


def test_a_spike_survives_in_the_chart_of_a_long_episode():
    values = np.zeros(100_000)
    values[54_321], values[7] = -3, np.nan
    points = plots._points(values)
    assert (54_321, -3) in points and len(points) < 300 and np.isfinite(points).all()


def test_a_zarr_without_its_data_is_refused(tmp_path, capsys):
    root = handmade.replay_buffer(tmp_path / "data.zarr")
    shutil.rmtree(root / "data")
    line = refusal(capsys, "inspect", f"--dataset.root={root}", f"--output_dir={tmp_path}/out")
    assert "no numeric array under data/" in line and ".gitignore" in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("lost", "problem"),
    [
        (["action"], "the dataset has no action"),
        (["state", "top"], "no camera and no observation"),
        (["state/.zarray"], "data/state has chunks but no .zarray"),
    ],
)
def test_a_zarr_that_lacks_a_part_has_a_problem(tmp_path, lost, problem):
    root = handmade.replay_buffer(tmp_path / "data.zarr")
    for path in [root / "data" / name for name in lost]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert any(problem in line for line in inspect(root, tmp_path / "out")["problems"])


def test_a_lerobot_dataset_without_its_tables_has_a_problem(tmp_path):
    root = handmade.v3(tmp_path / "data")
    shutil.rmtree(root / "data")
    summary = inspect(root, tmp_path / "out")
    assert summary["sound_episodes"] == [] and "file-000.parquet is missing" in summary["problems"][0]


@pytest.mark.slow
def test_it_does_not_import_torch(tmp_path):
    """Importing it would take more memory than inspecting a thousand episodes does."""
    flags = [f"--dataset.root={handmade.v2(tmp_path / 'data')}", f"--output_dir={tmp_path}/out"]
    program = f"from lerobot_like.scripts.inspect import main, sys; sys.exit(main({flags}) or 'torch' in sys.modules)"
    run_apart([sys.executable, "-c", program])
    assert (tmp_path / "out/inspect.html").exists()
