import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from lerobot_like import InputError, make_env

IMAGE = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)


class Echo(gymnasium.Env):
    """Observes its last action and constant images. It ends after `length` steps, and cannot render."""

    action_space = spaces.Box(-1, 1, (1, 2))
    observation_space = spaces.Dict(
        [
            ("action", action_space),
            ("door", spaces.Discrete(2)),
            ("environment_state", spaces.Box(0, 9, (1,))),
            ("pixels", spaces.Dict(front=spaces.Box(0, 255, IMAGE.shape, np.uint8))),
            ("gray", spaces.Box(0, 255, IMAGE.shape[1:], np.uint8)),
        ]
    )

    def __init__(self, length=9, info=None):
        self.length = length
        self.info = info or {}

    def reset(self, seed=None, options=None):
        self.steps = 0
        return self.observe(np.zeros((1, 2))), {}

    def step(self, action):
        self.steps += 1
        return self.observe(action), 0.5, self.steps == self.length, False, self.info

    def observe(self, action):
        images = {"pixels": {"front": IMAGE}, "gray": IMAGE[0]}
        return {"action": action, "door": 1, "environment_state": [self.steps], **images}


gymnasium.register("Echo-v0", Echo, max_episode_steps=2)


def test_nested_observations_get_lerobots_keys_and_actions_are_clipped():
    env = make_env("gym", task="Echo-v0")
    env.reset(seed=0)
    observation = env.step(np.float32([0.25, 7]))[0]
    assert observation in env.observation_space
    assert observation["observation.state"].tolist() == [0.25, 1, 0, 1]
    assert observation["observation.environment_state"].tolist() == [1]
    np.testing.assert_array_equal(observation["observation.images.front"], IMAGE.transpose(1, 2, 0))
    np.testing.assert_array_equal(observation["observation.images.gray"], np.stack([IMAGE[0]] * 3, axis=-1))


@pytest.mark.parametrize(
    ("settings", "ending"), [({}, (False, True)), ({"episode_length": 5, "kwargs": {"length": 2}}, (True, False))]
)
def test_a_time_limit_truncates_and_does_not_terminate(settings, ending):
    env = make_env("gym", task="Echo-v0", **settings)
    env.start(0)
    outcomes = [env.advance(np.zeros(2)) for _ in range(2)]
    assert [(outcome.terminated, outcome.truncated) for outcome in outcomes] == [(False, False), ending]


@pytest.mark.parametrize(("info", "success"), [({}, None), ({"is_success": 0}, False), ({"success": 1.0}, True)])
def test_success_comes_from_info_and_is_none_without_it(info, success):
    env = make_env("gym", task="Echo-v0", kwargs={"info": info})
    env.start(0)
    assert env.advance(np.zeros(2)).success is success


def test_an_environment_that_cannot_render_says_so():
    assert "Echo-v0 cannot render here" in make_env("gym", task="Echo-v0").config.video_problem()


def test_discrete_actions_are_rejected():
    with pytest.raises(InputError, match="continuous actions"):
        make_env("gym", task="CartPole-v1")
