"""Meta-World against its own benchmark, and LeRobot's names for it."""

import itertools
import pickle

import numpy as np
import pyarrow.parquet as pq
import pytest

from lerobot_like import InputError, load_dataset, make_env
from lerobot_like.config.load import resolve_train
from lerobot_like.envs import MetaworldConfig
from lerobot_like.envs.metaworld.tasks import GROUPS, SENTENCES
from lerobot_like.envs.simulator import UnstableSimulation
from lerobot_like.features import ACTION, ENV_STATE, IMAGE, SUCCESS
from lerobot_like.scripts.common.flags import parse_flags
from tests.helpers import read_json, run_here

FROM_STATE = "environment_state_agent_pos"


def env_of(task, *flags):
    return resolve_train(parse_flags(["--env.type=metaworld", f"--env.task={task}", *flags]))[0].env


def test_tasks_and_groups_take_lerobots_spellings():
    assert env_of("metaworld-push-v2", "--env.multitask_eval=true", "--env.obs_type=pixels") == MetaworldConfig()
    assert env_of("mt10") == env_of(",".join(GROUPS["MT10"])) and env_of("mt10").task == "MT10"
    assert env_of("Reach, very_hard").task_names() == ["reach-v3", *GROUPS["very_hard"]]
    assert sorted(env_of("easy,medium,hard,very_hard").task_names()) == sorted(env_of("MT50").task_names())
    assert len(set(SENTENCES.values())) == 50
    with pytest.raises(InputError, match=r"Did you mean door-open-v3\?.*MT10.*window-open-v3"):
        env_of("reach-v3,dor-open")
    with pytest.raises(InputError, match="names push-v3 twice"):
        env_of("MT10,push")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["pick-place-v3", "window-close-v3", "box-close-v3"])
def test_an_episode_follows_from_its_seed_and_is_the_benchmarks_own(task):
    env = make_env("metaworld", task=task, obs_type=FROM_STATE)
    import metaworld  # After OpenGL has been selected.

    assert set(SENTENCES) == set(metaworld.ALL_V3_ENVIRONMENTS) and GROUPS["MT10"] == (*metaworld.env_dict.MT10_V3,)
    first, _ = env.reset(seed=2)
    other, _ = env.reset(seed=3)
    env.step(np.ones(4))
    observation, _ = env.reset(seed=2)
    assert observation[ENV_STATE].tolist() == first[ENV_STATE].tolist()
    assert first[ENV_STATE][-3:].tolist() != other[ENV_STATE][-3:].tolist(), "each seed has its own goal"

    theirs = metaworld.ALL_V3_ENVIRONMENTS[task]()
    goal = {"env_cls": type(theirs), "rand_vec": env._task.env._last_rand_vec, "partially_observable": False}
    theirs.set_task(metaworld.Task(task, pickle.dumps(goal)))
    assert theirs.reset()[0].astype(np.float32).tolist() == first[ENV_STATE].tolist()
    for action in itertools.islice(env.expert(), 200):
        observation, reward, terminated, _, _ = env.step(action)
        expected, expected_reward, _, _, info = theirs.step(action)
        assert observation[ENV_STATE].tolist() == expected.astype(np.float32).tolist()
        assert (reward, terminated) == (expected_reward, info["success"])
    assert terminated
    with pytest.raises(UnstableSimulation):
        env.advance(np.full(4, np.nan))


@pytest.mark.slow
def test_images_survive_other_cameras_and_are_upright():
    def camera(kind, task, height):
        env = make_env(kind, task=task, observation_height=height, observation_width=32, render_quality="fast")
        return lambda: next(values for values in env.reset(seed=0)[0].values() if values.ndim == 3)

    aloha, door = camera("aloha", "AlohaTransferCube-v0", 24), camera("metaworld", "door-open-v3", 24)
    expected = aloha(), door()
    for height in range(8, 13):  # More than are kept.
        camera("metaworld", "door-open-v3", height)()
    np.testing.assert_equal((aloha(), door()), expected)
    redness = expected[1][..., 0].astype(int) - expected[1][..., 1]
    assert expected[1].shape == (24, 32, 3) and redness[:12, :16].max() > 50 > redness[:, 24:].max(), "the arm is left"


@pytest.mark.slow
def test_a_recording_has_each_sentence_and_clipped_actions_that_end_soon_after_success(tmp_path):
    flags = ["--env.type=metaworld", "--env.task=reach,door-open", f"--env.obs_type={FROM_STATE}", "--n_episodes=1"]
    assert run_here("record", *flags, f"--output_dir={tmp_path / 'data'}") == 0
    frames = list(load_dataset(tmp_path / "data"))
    sentences = pq.read_table(tmp_path / "data/meta/tasks.parquet")["task"].to_pylist()
    assert sentences == [SENTENCES["reach-v3"], SENTENCES["door-open-v3"]]
    assert max(float(frame[ACTION].abs().max()) for frame in frames) == 1 and IMAGE not in frames[0]
    assert sum(bool(frame[SUCCESS]) for frame in frames) == 2 * 9
    assert read_json(tmp_path / "data/meta/info.json")["robot_type"] == "metaworld"
