import base64
import json
import re
import shutil
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import load_dataset
from lerobot_like.training.report.charts import Axis, Series, chart
from tests.helpers import ALOHA, SHORT_EVAL, read_json, refusal, run_here, train_toy

NASTY = "<img src=x onerror=alert(1)>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += f"{data}|"


@pytest.fixture(scope="module")
def run(aloha_data, tmp_path_factory):
    flags = [*ALOHA, *SHORT_EVAL, "--steps=4", "--log_freq=1", "--eval_freq=2", "--dataset.eval_split=0.3"]
    return train_toy(aloha_data, tmp_path_factory.mktemp("report") / "cube", *flags, "--max_eval_samples=8")


def test_training_leaves_a_page_with_everything_in_it(run):
    page = Page(run / "report.html")
    for title in "Loss", "Success, %", "Throughput", "Data wait", "Where the cube began", "left_arm_waist":
        assert f"|{title}|" in page.text
    assert all(source.startswith("data:") for source in page.sources) and "script" not in page.tags
    videos = [base64.b64decode(source.partition(",")[2]) for source in page.sources if source.startswith("data:video")]
    assert videos == [path.read_bytes() for path in sorted(run.glob("eval/000004/videos/*"))] != []
    assert page.text.count(", max reward") == 3


def test_what_it_draws_is_the_held_out_episode_and_the_cubes_true_place(run, aloha_data):
    (episode,) = read_json(run / "validation.json")["episodes"]
    assert episode["recorded"][7] == load_dataset(aloha_data, [2])[7]["action"].tolist()
    assert [(plan["first_row"], len(plan["actions"])) for plan in episode["plans"][-2:]] == [(342, 8), (399, 1)]
    from gym_aloha.utils import sample_box_pose

    for each in read_json(run / "eval/000004/eval_info.json")["per_episode"]:
        assert each["start"]["cube"] == pytest.approx(sample_box_pose(each["seed"])[:2])


def test_several_runs_are_overlaid_with_their_differences_and_their_text_stays_text(run, toy_data, tmp_path):
    other = train_toy(toy_data, tmp_path / NASTY, "--steps=4", "--log_freq=2", f"--job_name={NASTY}", "--seed=7")
    with (other / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 5, NASTY: 1, "loss": float("nan")}) + '\n{"step": 6, "lo')
    runs = json.dumps([str(run), str(other), str(run / "eval/000002")])
    for _ in range(2):  # A report may replace a report.
        assert run_here("report", f"--runs={runs}", f"--output={tmp_path}/page.html") == 0
    page = Page(tmp_path / "page.html")
    differences = page.text.partition("Where the settings differ")[2].partition("All settings")[0]
    assert "--seed|1000|7|" in differences and NASTY in differences and "img" not in page.tags
    loss = re.search(r'aria-label="Loss">.*?</svg>', (tmp_path / "page.html").read_text())[0]
    assert loss.count("<polyline") == 2


def test_a_run_cannot_pull_another_file_into_the_page(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=True)
    path = copy / "eval/000004/eval_info.json"
    path.write_text(path.read_text().replace("videos/seed", "../../../seed"))
    assert "outside its folder" in refusal(capsys, "report", f"--runs={copy}", f"--output={tmp_path}/page.html")


@given(st.lists(st.tuples(st.integers(0, 10**7), st.floats(-1e30, 1e30, width=64)), min_size=1), st.booleans())
def test_every_point_lies_inside_its_chart(points, log):
    (path,) = re.findall(r'points="(.*?)"', chart("", [Series("", "", points)], "", log=log))
    assert all(0 <= float(x) <= 440 and 0 <= float(y) <= 250 for x, y in (each.split(",") for each in path.split()))


@given(st.floats(1e-20, 1e20), st.floats(31, 1e20))
def test_a_logarithmic_axis_has_enough_marks_to_be_read(low, ratio):
    axis = Axis.around([low, low * ratio], may_be_log=True)
    assert axis.is_log
    assert 2 <= len(axis.ticks()) <= 8
