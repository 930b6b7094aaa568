import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import InputError
from lerobot_like.config.load import resolve_train
from lerobot_like.config.validate import check_train
from lerobot_like.features import Feature
from lerobot_like.policies import DiffusionConfig
from lerobot_like.policies.common.episode_noise import EpisodeNoise
from lerobot_like.scripts.common.flags import parse_flags
from lerobot_like.utils.images import crop
from tests.helpers import logged, random_batch, random_observation, tiny_policy, toy_flags, train_toy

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


@pytest.mark.parametrize("prediction_type", ["epsilon", "sample", "v_prediction"])
def test_the_loss_is_zero_for_the_prediction_from_which_the_sampler_recovers_the_actions(prediction_type):
    policy = tiny_policy("diffusion", {"observation.state": [3]}, prediction_type=prediction_type, clip_sample=False)
    batch = random_batch(policy)
    batch["noise.timestep"] = torch.tensor([0, 33, 33, 66])
    actions, epsilon, timesteps = batch["action"], batch["noise.action"], batch["noise.timestep"]
    velocity = policy._scheduler.get_velocity(actions, epsilon, timesteps)
    ideal = {"epsilon": epsilon, "sample": actions, "v_prediction": velocity}[prediction_type]
    noisy_actions = []

    def predict_the_ideal(module, inputs, output):
        noisy_actions.append(inputs[0])
        assert torch.equal(inputs[1], timesteps)
        return ideal + error

    policy.unet.register_forward_hook(predict_the_ideal)
    for error in 0.0, 0.5:
        assert policy(batch)["loss"].item() == pytest.approx(error**2)
    for index, timestep in enumerate(timesteps.tolist()):
        step = policy._scheduler.step(ideal[index], timestep, noisy_actions[0][index])
        torch.testing.assert_close(step.pred_original_sample, actions[index])


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9)), min_size=1), st.integers(1, 7), st.integers(1, 7))
def test_a_crop_is_a_slice_of_the_image_with_its_edges_repeated(corners, height, width):
    images = torch.arange(len(corners) * 2 * 5 * 6.0).reshape(-1, 2, 5, 6)
    padded = torch.nn.functional.pad(images, [20] * 4, mode="replicate")
    expected = [
        each[:, 20 + top :, 20 + left :][:, :height, :width] for each, (top, left) in zip(padded, corners, strict=True)
    ]
    assert torch.equal(crop(images, torch.tensor(corners), (height, width)), torch.stack(expected))


def test_each_sample_has_its_own_crop_inside_the_image():
    corners = random_batch(tiny_policy("diffusion", INPUTS), steps_left=[9] * 200)["noise.crop"]
    assert corners.amin(0).tolist() == [[0, 0], [0, 0]] and corners.amax(0).tolist() == [[2, 4], [6, 0]]


@pytest.mark.parametrize(("n_obs_steps", "n_action_steps", "n_needed"), [(1, 4, 3), (2, 4, 6), (3, 2, 12)])
def test_skipping_unneeded_observations_changes_nothing(n_obs_steps, n_action_steps, n_needed):
    policy = tiny_policy("diffusion", INPUTS, n_obs_steps=n_obs_steps, n_action_steps=n_action_steps).eval()
    observations = [random_observation(policy) for _ in range(12)]
    policy.reset([1, 2, 3])
    needed, actions = [], []
    for observation in observations:
        needed.append(policy.needs_observation)
        actions.append(policy.select_action(observation if needed[-1] else {}))
    assert sum(needed) == n_needed

    noise = EpisodeNoise([1, 2, 3])
    for step in range(0, 12, n_action_steps):
        history = [policy.normalized_inputs(observations[max(0, step - age)]) for age in reversed(range(n_obs_steps))]
        chunk = policy.predict_chunk(history, noise).actions
        assert torch.equal(chunk[:, :n_action_steps], torch.stack(actions[step : step + n_action_steps], dim=1))


def test_noise_of_the_wrong_shape_is_refused():
    policy = tiny_policy("diffusion", INPUTS)
    with pytest.raises(InputError, match=r"\(3, 8, 2\)"):
        policy.select_action(random_observation(policy), noise=torch.zeros(3, 4, 2))


def test_the_recipe_warms_up_and_decays_unless_a_flag_says_otherwise(toy_data, tmp_path):
    default = train_toy(toy_data, tmp_path / "default", "--steps=6", "--log_freq=1", policy="diffusion")
    assert [lr for _, lr in logged(default, "lr")] == pytest.approx(
        [0.005, 0.01, 0.01, 0.0085355, 0.005, 0.0014645], rel=1e-4
    )
    constant = train_toy(
        toy_data, tmp_path / "constant", "--steps=4", "--log_freq=1", "--scheduler.type=constant", policy="diffusion"
    )
    assert [lr for _, lr in logged(constant, "lr")] == pytest.approx([0.005, 0.01, 0.01, 0.01])


@pytest.mark.parametrize("compile_model", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_copy_is_compiled_as_the_original_is(compile_model):
    duplicate = copy.deepcopy(tiny_policy("diffusion", INPUTS, compile_model=compile_model))
    assert (duplicate.unet._compiled_call_impl is not None) == compile_model


@pytest.mark.parametrize("flag", ["--micro_batch_size=2", "--backend.type=fsdp"])
@pytest.mark.parametrize(
    ("mode", "fix"), [("reduce-overhead", "default"), ("max-autotune", "max-autotune-no-cudagraphs")]
)
def test_compile_models_cuda_graphs_are_refused_where_ours_are(toy_data, tmp_path, flag, mode, fix):
    def check(device, mode):
        flags = [flag, "--policy.compile_model=true", f"--policy.compile_mode={mode}", f"--policy.device={device}"]
        config, _ = resolve_train(parse_flags(toy_flags(toy_data, tmp_path, *flags, policy="diffusion")))
        check_train(config, n_processes=1)

    with pytest.raises(InputError, match=f"CUDA graphs.*Set --policy.compile_mode={fix}"):
        check("cuda", mode)
    check("cuda", fix)
    check("cpu", mode)  # A CPU has no CUDA graphs.
