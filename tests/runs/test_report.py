import base64
import json
import re
import shutil
import tarfile
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import InputError, load_dataset
from lerobot_like.runs.folder import RunFolder
from lerobot_like.runs.report.charts import Axis, Series, chart
from lerobot_like.runs.report.page import is_report, write_report
from tests.helpers import ALOHA, REPOSITORY, SHORT_EVAL, read_json, refusal, run_here, train_toy

MARKUP = "<img src=x onerror=alert(1)>"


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


@pytest.mark.slow
def test_training_writes_a_self_contained_report(run):
    page = Page(run / "report.html")
    for title in "Loss", "Success rate, %", "Throughput", "Data wait", "Initial cube position", "left_arm_waist":
        assert f"|{title}|" in page.text
    assert all(source.startswith("data:") for source in page.sources) and "script" not in page.tags
    videos = [base64.b64decode(source.partition(",")[2]) for source in page.sources if source.startswith("data:video")]
    assert videos == [path.read_bytes() for path in sorted(run.glob("eval/000004/videos/*"))] != []
    assert page.text.count(", max reward") == 3


@pytest.mark.slow
def test_the_plotted_data_is_the_held_out_episode_and_the_cubes_true_position(run, aloha_data):
    (episode,) = read_json(run / "validation.json")["episodes"]
    assert episode["recorded"][7] == load_dataset(aloha_data, [2])[7]["action"].tolist()
    assert [(plan["first_row"], len(plan["actions"])) for plan in episode["plans"][-2:]] == [(342, 8), (399, 1)]
    from gym_aloha.utils import sample_box_pose

    for each in read_json(run / "eval/000004/eval_info.json")["per_episode"]:
        assert each["start"]["cube"] == pytest.approx(sample_box_pose(each["seed"])[:2])


@pytest.mark.slow
def test_several_runs_are_overlaid_with_their_differences_and_their_text_is_escaped(run, toy_data, tmp_path):
    other = train_toy(toy_data, tmp_path / MARKUP, "--steps=4", "--log_freq=2", f"--job_name={MARKUP}", "--seed=7")
    with (other / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 5, MARKUP: 1, "loss": float("nan")}) + '\n{"step": 6, "lo')
    runs = json.dumps([str(run), str(other), str(run / "eval/000002")])
    for _ in range(2):  # A report may replace a report.
        assert run_here("report", f"--runs={runs}", f"--output={tmp_path}/page.html") == 0
    page = Page(tmp_path / "page.html")
    differences = page.text.partition("Settings that differ")[2].partition("All settings")[0]
    assert "--seed|1000|7|" in differences and MARKUP in differences and "img" not in page.tags
    loss = re.search(r'aria-label="Loss">.*?</svg>', (tmp_path / "page.html").read_text())[0]
    assert loss.count("<polyline") == 2


@pytest.mark.slow
def test_a_run_cannot_pull_another_file_into_the_page(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=True)
    path = copy / "eval/000004/eval_info.json"
    path.write_text(path.read_text().replace("videos/seed", "../../../seed"))
    assert "outside its folder" in refusal(capsys, "report", f"--runs={copy}", f"--output={tmp_path}/page.html")


def write_evaluation(folder, successes, name="cube"):
    """Write the output of `eval`, with one episode for each item of `successes`."""
    episodes = [
        {"seed": seed, "success": success, "max_reward": 1, "start": {name: [seed, 0]}}
        for seed, success in enumerate(successes)
    ]
    overall = {"n_episodes": len(episodes), "pc_success": 100 * sum(successes) / len(successes)}
    content = {"overall": overall | {"pc_success_ci95": [10, 90]}, "per_episode": episodes}
    (folder / "eval_info.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("successes", "summary", "caption"),
    [
        ([True], "100% success in 1 episode (95% CI 10 to 90)", "No episode failed"),
        ([True, False, True, True], "75% success in 4 episodes", "1 episode failed"),
        ([False, False], "0% success in 2 episodes", "2 episodes failed"),
    ],
)
def test_failed_episodes_are_counted_and_drawn_as_crosses(tmp_path, successes, summary, caption):
    write_evaluation(tmp_path, successes)
    write_report([RunFolder(tmp_path)], tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    assert summary in html and caption in html
    markers = {int(seed): tag for tag, seed in re.findall(r"<(circle|path) [^>]*><title>seed (\d+)", html)}
    assert markers == {seed: "circle" if success else "path" for seed, success in enumerate(successes)}


def test_markup_in_a_name_is_escaped_once(tmp_path):
    (tmp_path / MARKUP).mkdir()
    write_evaluation(tmp_path / MARKUP, [True], name=f'">{MARKUP}')
    write_report([RunFolder(tmp_path / MARKUP)], tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert "img" not in page.tags and "&lt;" not in page.text
    assert f'|Initial ">{MARKUP} position|' in page.text


def test_a_malformed_evaluation_is_an_input_error(tmp_path):
    (tmp_path / "eval_info.json").write_text('{"overall": {"pc_success": 1}}')
    with pytest.raises(InputError, match=r"missing or malformed value.*n_episodes"):
        write_report([RunFolder(tmp_path)], tmp_path / "page.html")
    assert not (tmp_path / "page.html").exists()


def test_a_released_report_is_recognised_and_other_html_is_not(tmp_path):
    path = tmp_path / "page.html"
    with tarfile.open(REPOSITORY / "tests/released/6a73b72/files.tar.xz") as archive:
        released = next(member for member in archive if member.name.endswith("report.html"))
        path.write_bytes(archive.extractfile(released).read())
    assert is_report(path)
    path.write_text("<!doctype html>\n<title>My notes</title>")
    assert not is_report(path)


@given(st.lists(st.tuples(st.integers(0, 10**7), st.floats(-1e30, 1e30, width=64)), min_size=1), st.booleans())
def test_every_point_lies_inside_its_chart(points, log):
    (path,) = re.findall(r'points="(.*?)"', chart("", [Series("", "", points)], "", allow_log=log).svg)
    assert all(0 <= float(x) <= 440 and 0 <= float(y) <= 250 for x, y in (each.split(",") for each in path.split()))


@given(st.floats(1e-20, 1e20), st.floats(31, 1e20))
def test_a_logarithmic_axis_has_enough_ticks_to_be_read(low, ratio):
    axis = Axis.around([low, low * ratio], allow_log=True)
    assert axis.is_log
    assert 2 <= len(axis.ticks()) <= 8
