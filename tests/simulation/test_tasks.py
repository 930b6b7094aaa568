"""Several tasks in `record`, `train`, `eval`, the report and `compare`."""

import numpy as np
import pytest

from lerobot_like import load_dataset, make_env
from lerobot_like.envs import AlohaConfig, EnvConfig
from lerobot_like.envs.aloha.config import INSERTION, TRANSFER_CUBE
from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, ENV_STATE, STATE
from lerobot_like.policies import PolicyConfig
from lerobot_like.utils.settings import build, to_dict
from tests.helpers import contents, read_json, refusal, run_here
from tests.simulation.chores import ChoresConfig, ListenerConfig

BOTH = ["--env.type=chores", "--env.task=left,right"]
EPISODES = ["--eval.n_episodes=6", "--eval.batch_size=4"]
TRAIN = ["train", "--policy.type=listener", "--policy.device=cpu", "--steps=1", *EPISODES]


@pytest.fixture(scope="module", autouse=True)
def plug_ins():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(EnvConfig.get_known_choices(), "chores", ChoresConfig)
        patch.setitem(PolicyConfig.get_known_choices(), "listener", ListenerConfig)
        yield


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, plug_ins):
    root = tmp_path_factory.mktemp("tasks") / "data"
    assert run_here("record", *BOTH, "--n_episodes=3", "--seed=0", f"--output_dir={root}") == 0
    return root


@pytest.fixture(scope="module")
def run(recorded):
    assert run_here(*TRAIN, *BOTH, f"--dataset.root={recorded}", f"--output_dir={recorded.parent / 'run'}") == 0
    return recorded.parent / "run"


def evaluate(run, folder, *flags):
    flags = flags if any("dataset" in flag for flag in flags) else [*EPISODES, *flags]
    assert run_here("eval", f"--policy.path={run}", f"--output_dir={folder}", *flags) == 0
    return read_json(folder / "eval_info.json")


def successes(info):
    return {task: round(own["pc_success"] * own["n_episodes"] / 100) for task, own in info["per_task"].items()}


@pytest.mark.parametrize("text", ["left,right", " left , right", "[left, right]", ["left", "right"]])
def test_every_spelling_gives_one_config_which_survives_saving(text):
    env = build(EnvConfig, {"type": "chores", "task": text}).settled()
    assert to_dict(env) == {"type": "chores", "task": "left,right", "episode_length": 6, "pad_state_to": 3}
    assert build(EnvConfig, to_dict(env)) == env


def test_one_task_gives_the_environments_own_config():
    env = build(EnvConfig, {"type": "aloha", "task": INSERTION, "pad_state_to": 14}).settled()
    assert env == AlohaConfig() and "pad_state_to" not in to_dict(env)
    with pytest.raises(InputError, match="one task"):
        make_env("chores", task="left,right")
    observation, _ = make_env("chores", task="left", pad_state_to=4).reset(seed=1)
    assert (observation[ENV_STATE] > 0).tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--env.type=aloha", f"--env.task={INSERTION},Juggle"], f"Juggle is not valid: it takes {INSERTION} or"),
        (["--env.type=aloha", f"--env.task={TRANSFER_CUBE},{TRANSFER_CUBE}"], "twice"),
        (["--env.type=aloha", f"--env.task={TRANSFER_CUBE},"], "empty name"),
        (["--env.type=chores", "--env.task=right,up"], "differ in their action: size 1 against size 2"),
        ([*BOTH, "--eval.instruction= "], "empty sentence"),
        ([*BOTH, "--policy.type=tdmpc", "--online.enable=true"], "learns one task"),
    ],
)
def test_bad_tasks_are_refused(capsys, flags, cause):
    assert cause in refusal(capsys, "train", *flags)


def test_a_recording_takes_the_tasks_in_turn_with_their_sentences_and_padding(recorded):
    note = read_json(recorded / "meta/recording.json")
    assert (note["seeds"], note["failed_seeds"]) == ([1, 0, 2, 1, 4, 2], [0, 3])
    firsts = [frame for frame in load_dataset(recorded) if frame["frame_index"] == 0]
    assert [int(frame["task_index"]) for frame in firsts] == [0, 1] * 3
    for frame, seed in zip(firsts, note["seeds"], strict=True):
        scene = np.random.default_rng(seed).uniform(1, 2, 3).astype(np.float32)
        assert frame[ENV_STATE].tolist() == [*scene[:2], scene[2] if frame["task_index"] else 0]


def test_noise_moves_the_robot_but_is_not_saved_as_the_action(tmp_path):
    flags = ["--env.type=chores", "--env.task=right", "--n_episodes=1", "--action_noise=0.1"]
    assert run_here("record", *flags, f"--output_dir={tmp_path / 'data'}") == 0
    positions, actions = np.array([(each[STATE], each[ACTION]) for each in load_dataset(tmp_path / "data")])[..., 0].T
    assert len(set(actions)) == 1 and 0.02 < np.std(np.diff(positions) - actions[0]) < 0.3


def test_each_task_is_scored_as_it_is_alone_and_hears_its_sentence(run, tmp_path, capsys):
    info = evaluate(run, tmp_path / "both")
    assert successes(info) == {"left": 4, "right": 6} and info["overall"]["n_episodes"] == 12
    assert info["per_task"]["left"].keys() == info["overall"].keys()
    assert info["per_episode"] == read_json(next(run.glob("eval/*/eval_info.json")))["per_episode"]
    assert "left:  success 67% of 6" in capsys.readouterr().out
    assert info["failures"] == [{"task": "left", "seed": seed, "stage": "left: anywhere"} for seed in (1002, 1005)]
    assert {path.name for path in (tmp_path / "both/videos").iterdir()} == {
        f"0_left_seed_{n}.mp4" for n in (1002, 1005)
    }
    page = (tmp_path / "both/report.html").read_text()
    assert "67% of 6" in page and "1002 of left, 1005 of left" in page

    alone = evaluate(run, tmp_path / "alone", "--env.task=left")
    assert [{"task": "left", **row, "video": None} for row in alone["per_episode"]] == [
        row | {"video": None} for row in info["per_episode"][:6]
    ]
    assert successes(evaluate(run, tmp_path / "told", "--eval.instruction=go left")) == {"left": 4, "right": 0}
    swapped = evaluate(run, tmp_path / "swapped", "--eval.instructions={left: go right}")
    assert successes(swapped) == {"left": 0, "right": 6}
    assert successes(evaluate(run, tmp_path / "deaf", "--policy.listens=false")) == {"left": 0, "right": 6}
    flags = ["eval", f"--policy.path={run}"]
    assert "language_encoder" in refusal(capsys, *flags, "--policy.listens=false", "--eval.instruction=go")
    assert "tasks are left, right" in refusal(capsys, *flags, "--eval.instructions={up: go}")

    runs = f"--runs=[{tmp_path / 'both'},{tmp_path / 'told'}]"
    assert run_here("compare", runs, f"--output_dir={tmp_path / 'compared'}") == 0
    compared = read_json(tmp_path / "compared/compare.json")
    assert [group["per_task"]["right"]["mean"] for group in compared["groups"]] == [100, 0]
    assert compared["pairs"][0]["difference"] == pytest.approx(50) and compared["pairs"][0]["p_value"] == 2 / 2**6
    assert "<td>right</td>" in (tmp_path / "compared/report.html").read_text()


def test_a_run_on_both_tasks_may_be_evaluated_on_one(recorded, tmp_path):
    flags = ["--env.type=chores", "--env.task=left", f"--dataset.root={recorded}", "--eval.n_videos=0"]
    assert run_here(*TRAIN, *flags, f"--output_dir={tmp_path}") == 0
    assert successes(read_json(next(tmp_path.glob("eval/*/eval_info.json")))) == {"left": 4}


def test_offline_errors_are_split_by_sentence(run, recorded, tmp_path):
    info = evaluate(run, tmp_path / "own", f"--dataset.root={recorded}")
    assert {task: (own["action_error"], own["n_episodes"]) for task, own in info["per_task"].items()} == {
        "go <left>": (0, 3),
        "go <right>": (0, 3),
    }
    told = evaluate(run, tmp_path / "told", f"--dataset.root={recorded}", "--eval.instruction=go left")
    wrong = [2 * float(frame[ACTION]) for frame in load_dataset(recorded) if frame["task_index"] == 1]
    assert [own["action_error"] for own in told["per_task"].values()] == pytest.approx([0, np.mean(wrong)])
    assert "<td>go &lt;right&gt;</td>" in (tmp_path / "told/report.html").read_text()


@pytest.mark.slow
def test_workers_give_the_same_recording_and_scores(run, recorded, tmp_path):
    flags = ["--n_episodes=3", "--seed=0", "--num_sim_workers=2", f"--output_dir={tmp_path / 'data'}"]
    assert run_here("record", *BOTH, *flags) == 0
    assert contents(tmp_path / "data") == contents(recorded)
    info = evaluate(run, tmp_path / "scores", "--num_sim_workers=1")
    assert info["per_episode"] == read_json(next(run.glob("eval/*/eval_info.json")))["per_episode"]
