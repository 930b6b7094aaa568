import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import InputError
from lerobot_like.features import Feature
from lerobot_like.pictures import cut_out
from lerobot_like.policies import DiffusionConfig
from tests.helpers import logged, random_batch, random_observation, tiny_policy, train_toy

INPUTS = {"observation.state": [3], "observation.images.a": [3, 16, 24], "observation.images.b": [3, 20, 20]}


def test_the_defaults_are_the_published_model():
    features = {"observation.image": Feature("VISUAL", (3, 96, 96)), "observation.state": Feature("STATE", (2,))}
    config = DiffusionConfig().fitted_to(features | {"action": Feature("ACTION", (2,))}, "pusht")
    with torch.device("meta"):
        policy = config.make()
    assert sum(parameter.numel() for parameter in policy.parameters()) == 262_709_026  # As LeRobot counts it.
    assert config.windows() == dict.fromkeys(features, range(-1, 1)) | {"action": range(-1, 15)}


@pytest.mark.parametrize("settings", [{}, {"use_separate_rgb_encoder_per_camera": True, "resize_shape": [18, 18]}])
def test_the_loss_runs_on_the_meta_device_and_reaches_every_parameter(settings):
    policy = tiny_policy("diffusion", INPUTS, **settings).to("meta")
    policy({key: values.to("meta") for key, values in random_batch(policy).items()})["loss"].backward()
    assert all(parameter.grad is not None for parameter in policy.parameters())


def test_the_loss_trains_what_the_scheduler_undoes():
    policy = tiny_policy("diffusion", {"observation.state": [3]})
    batch, seen = random_batch(policy), []
    policy.unet.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0]))
    policy(batch)
    torch.testing.assert_close(
        seen[0], policy._scheduler.add_noise(batch["action"], batch["noise.action"], batch["noise.level"])
    )


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9)), min_size=1), st.integers(1, 7), st.integers(1, 7))
def test_a_cut_out_is_a_slice_of_the_picture_with_its_edges_repeated(corners, height, width):
    pictures = torch.arange(len(corners) * 2 * 5 * 6.0).reshape(-1, 2, 5, 6)
    padded = torch.nn.functional.pad(pictures, [20] * 4, mode="replicate")
    expected = [
        each[:, 20 + top :, 20 + left :][:, :height, :width] for each, (top, left) in zip(padded, corners, strict=True)
    ]
    assert torch.equal(cut_out(pictures, torch.tensor(corners), (height, width)), torch.stack(expected))


def test_each_sample_has_its_own_crop_inside_the_picture():
    corners = random_batch(tiny_policy("diffusion", INPUTS), steps_left=[9] * 200)["noise.crop"]
    assert corners.amin(0).tolist() == [[0, 0], [0, 0]] and corners.amax(0).tolist() == [[2, 4], [6, 0]]


@pytest.mark.parametrize(("n_obs_steps", "n_action_steps", "looks"), [(1, 4, 3), (2, 4, 6), (3, 2, 12)])
def test_skipping_unneeded_observations_changes_nothing(n_obs_steps, n_action_steps, looks):
    policy = tiny_policy("diffusion", INPUTS, n_obs_steps=n_obs_steps, n_action_steps=n_action_steps).eval()
    moments = [random_observation(policy) for _ in range(12)]
    policy.reset([1, 2, 3])
    needed, actions = [], []
    for moment in moments:
        needed.append(policy.needs_observation)
        actions.append(policy.select_action(moment if needed[-1] else {}))
    assert sum(needed) == looks

    policy.reset([1, 2, 3])
    for step in range(0, 12, n_action_steps):
        history = [policy.normalized_inputs(moments[max(0, step - age)]) for age in reversed(range(n_obs_steps))]
        context = policy._context({key: torch.stack([each[key] for each in history], 1) for key in INPUTS})
        assert torch.equal(policy._denoise(context, None)[:, n_obs_steps - 1], actions[step])


def test_noise_of_the_wrong_shape_is_refused():
    policy = tiny_policy("diffusion", INPUTS)
    with pytest.raises(InputError, match=r"\(3, 8, 2\)"):
        policy.select_action(random_observation(policy), noise=torch.zeros(3, 4, 2))


def test_the_recipe_warms_up_and_decays_unless_a_flag_says_otherwise(toy_data, tmp_path):
    own = train_toy(toy_data, tmp_path / "own", "--steps=6", "--log_freq=1", policy="diffusion")
    assert [lr for _, lr in logged(own, "lr")] == pytest.approx(
        [0.005, 0.01, 0.01, 0.0085355, 0.005, 0.0014645], rel=1e-4
    )
    told = train_toy(
        toy_data, tmp_path / "told", "--steps=4", "--log_freq=1", "--scheduler.type=constant", policy="diffusion"
    )
    assert [lr for _, lr in logged(told, "lr")] == pytest.approx([0.005, 0.01, 0.01, 0.01])
