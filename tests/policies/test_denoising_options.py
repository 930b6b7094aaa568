"""The options that the PushT presets use."""

import numpy as np
import pytest
import torch

from lerobot_like import load_dataset, load_policy, make_env
from lerobot_like.config.merge import read_preset
from lerobot_like.datasets.mirror import FLIPS, parse_mirror
from lerobot_like.datasets.sampling import augment
from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, ENV_STATE, IMAGE, STATE
from lerobot_like.policies.denoising.config import ACTION_NOISE, TIMESTEP
from lerobot_like.policies.denoising.state_features import state_features
from lerobot_like.policies.lerobot.export import _unsupported_by_lerobot
from lerobot_like.training.validation import Validator
from tests.helpers import logged, random_batch, random_values, tiny_policy, train_toy, write_dataset

STATES = {STATE: [2], ENV_STATE: [4]}


def twins(kind, inputs, **settings):
    """Return a policy without the settings, and one with them that has the same weights."""
    plain, changed = tiny_policy(kind, inputs).eval(), tiny_policy(kind, inputs, **settings).eval()
    changed.load_state_dict(plain.state_dict())
    return plain, changed


def history_for(policy):
    return {key: random_values(each, 3, policy.n_obs_steps) for key, each in policy.config.input_features.items()}


def test_offsets_are_taken_in_raw_units_and_each_band_doubles_the_frequency():
    policy = tiny_policy("flow", STATES, use_point_offsets=True, fourier_bands=2)
    normalizer = policy.normalizer
    normalizer.stats(STATE)["max"][:] = torch.tensor([7.0, 3.0])  # From -1, so a unit is 4 and 2.
    normalizer.stats(ENV_STATE)["max"][:] = 50
    raw = {STATE: torch.tensor([[[3.0, 2.0]]]), ENV_STATE: torch.tensor([[[4.0, 2.0, 1.0, 5.0]]])}
    history = {key: normalizer.normalize(key, values) for key, values in raw.items()}
    offsets = torch.tensor([0.25, 0, -0.5, 1.5])
    values = torch.cat([history[STATE][0, 0], history[ENV_STATE][0, 0], offsets])
    angles = torch.pi * torch.cat([values, 2 * values])
    expected = torch.cat([offsets, angles.sin(), angles.cos()])
    torch.testing.assert_close(state_features(history, normalizer, policy.config)[0], expected)
    assert policy(random_batch(policy))["loss"].isfinite()


def test_without_a_camera_history_only_the_latest_image_is_loaded_and_read():
    policy = tiny_policy(
        "flow", {STATE: [2], IMAGE: [3, 16, 16]}, camera_history=False, vision_backbone="spatial_softmax"
    ).eval()
    assert random_batch(policy)[IMAGE].shape[1] == 1 and policy(random_batch(policy))["loss"].isfinite()
    history, noise = history_for(policy), torch.randn(3, *policy.config.chunk_shape)

    def matters(key, step):
        changed = history | {key: history[key].index_fill(1, torch.tensor(step), 0)}
        return not torch.equal(policy.predict_action_chunk(changed, noise), policy.predict_action_chunk(history, noise))

    assert [matters(key, step) for key in (IMAGE, STATE) for step in (0, 1)] == [False, True, True, True]


def test_the_camera_history_changes_nothing_without_a_camera():
    plain, changed = twins("flow", STATES, camera_history=False)
    history, noise = history_for(plain), torch.randn(3, *plain.config.chunk_shape)
    assert torch.equal(changed.predict_action_chunk(history, noise), plain.predict_action_chunk(history, noise))


@pytest.mark.parametrize("kind", ["flow", "diffusion"])
def test_the_loss_of_several_draws_is_the_mean_of_each_alone(kind):
    plain, policy = twins(kind, STATES, n_noise_draws=3)
    batch = random_batch(policy)
    alone = [plain(batch | {key: batch[key][:, n] for key in (ACTION_NOISE, TIMESTEP)})["loss"] for n in range(3)]
    assert len(set(torch.stack(alone).tolist())) == 3
    torch.testing.assert_close(policy(batch)["loss"], torch.stack(alone).mean())


def test_the_loss_decays_from_the_present_action_on(monkeypatch):
    policy = tiny_policy("flow", STATES, horizon=4, n_action_steps=1, loss_decay=0.5)
    errors = torch.zeros(4, 4, 2, requires_grad=True)
    monkeypatch.setattr(policy, "prediction_and_target", lambda *_: (errors, -1))
    policy(random_batch(policy))["loss"].backward()
    assert (16 * errors.grad[0, :, 0]).tolist() == pytest.approx([weight / 11 for weight in (16, 16, 8, 4)])


def test_the_noise_scale_multiplies_given_noise():
    plain, policy = twins("flow", STATES, noise_scale=0.5)
    history, noise = history_for(policy), torch.randn(3, *policy.config.chunk_shape)
    assert torch.equal(policy.predict_action_chunk(history, noise), plain.predict_action_chunk(history, noise / 2))


@pytest.mark.parametrize(("stride", "kept"), [(2, [1, 3, 5, 6]), (3, [2, 5, 6]), (7, [6]), (9, [6])])
def test_a_stride_keeps_the_last_action_of_each_group(stride, kept):
    plain, policy = twins("flow", STATES, action_stride=stride, n_action_steps=1)
    history, noise = history_for(policy), torch.randn(3, *policy.config.chunk_shape)
    assert torch.equal(policy.predict_action_chunk(history, noise), plain.predict_action_chunk(history, noise)[:, kept])
    with pytest.raises(InputError, match=f"more than the {len(kept)} .* at --policy.action_stride={stride}"):
        tiny_policy("flow", STATES, action_stride=stride, n_action_steps=5)


def test_validation_scores_a_policy_with_a_stride_at_the_recorded_pace(toy_data, tmp_path, monkeypatch):
    def spy(validator, policy):
        result = validate(validator, policy)
        strides.append(policy.config.action_stride)  # Evaluation uses the same object next.
        return result

    strides, validate = [], Validator.validate
    monkeypatch.setattr(Validator, "validate", spy)
    flags = "--steps=1", "--dataset.eval_episodes=[2]"
    runs = [train_toy(toy_data, tmp_path / n, *flags, f"--policy.action_stride={n}", policy="flow") for n in "12"]
    assert logged(runs[0], "val_action_error") == logged(runs[1], "val_action_error") != []
    assert strides == [1, 2]


def test_diffusion_may_not_clip_steps_that_are_normalized_one_by_one():
    settings = {"use_relative_actions": True, "normalize_each_step": True}
    tiny_policy("diffusion", STATES, clip_sample=False, **settings)
    with pytest.raises(InputError, match=r"--policy\.clip_sample=false"):
        tiny_policy("diffusion", STATES, **settings)


@pytest.mark.parametrize("mode", ["MEAN_STD", "MIN_MAX"])
def test_each_step_of_a_relative_chunk_is_learned_at_one_size_and_comes_back_in_raw_units(tmp_path, monkeypatch, mode):
    steps = np.random.default_rng(0).normal(size=(301, 2)).astype(np.float32) * np.float32([1, 20])
    steps[150] *= 8  # Moves the middle of the range away from the mean.
    walk = iter(zip(steps.cumsum(0), steps.cumsum(0)[1:] + steps[:-1] / 2, strict=False))
    data = write_dataset(tmp_path / "data", [300], (), lambda _: dict(zip((STATE, ACTION), next(walk), strict=True)))
    flags = "--policy.use_relative_actions=true", "--policy.normalize_each_step=true", "--policy.horizon=8"
    flags += (f"--policy.normalization_mapping.ACTION={mode}",)
    policy = load_policy(train_toy(data, tmp_path / "run", *flags, "--steps=1", policy="flow"))
    batch = random_batch(policy, [99] * 300) | load_dataset(data).read(np.arange(300), policy.config.windows())
    targets = []
    monkeypatch.setattr(policy, "prediction_and_target", lambda actions, *_: (targets.append(actions) or actions, 0))
    policy(batch)
    stats, (_, unit) = policy.normalizer.stats(ACTION), policy.normalizer.offset_and_scale(ACTION)
    sizes = targets[0].square().mean(0).sqrt() * unit / stats["std"]
    torch.testing.assert_close(sizes, torch.ones(8, 2), atol=0.1, rtol=0)
    monkeypatch.setattr(policy, "sample", lambda *_: targets[0])
    chunks = policy.predict_action_chunk({STATE: batch[STATE]})
    torch.testing.assert_close(chunks, batch[ACTION][:, 1:], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("inputs", "name"),
    [
        ({IMAGE: [3, 16, 16]}, "fourier_bands"),
        ({STATE: [2]}, "use_point_offsets"),
        ({STATE: [2], ENV_STATE: [5]}, "use_point_offsets"),
        (STATES, "normalize_each_step"),
    ],
)
def test_an_option_without_what_it_acts_on_is_refused(inputs, name):
    with pytest.raises(InputError, match=f"--policy.{name} needs"):
        tiny_policy("flow", inputs, **{name: 1 if name == "fourier_bands" else True})


def test_an_export_to_lerobot_refuses_only_what_changes_the_actions():
    config = tiny_policy("diffusion", STATES, fourier_bands=1, noise_scale=0.5, loss_decay=0.5, n_noise_draws=2).config
    assert list(_unsupported_by_lerobot(config)) == ["--policy.fourier_bands=1", "--policy.noise_scale=0.5"]


@pytest.mark.parametrize("preset", ["flow-pusht-small", "diffusion-pusht-small", "flow-pusht-pixels-small"])
def test_the_presets_mirror_is_a_symmetry_of_the_simulator(preset):
    values = read_preset(preset)
    vectors, flips = parse_mirror(values["dataset"]["mirror"])
    env, ends = make_env("pusht", **{key: each for key, each in values["env"].items() if key != "type"}), []
    for mirror, angle in (np.asarray, 0.3), (vectors[ACTION], np.pi / 2 - 0.3):
        env.reset(seed=0)
        env.upstream.block.angle = angle  # Set first, because rotating the block moves it.
        env.upstream.agent.position, env.upstream.block.position = mirror(np.array([[230.0, 170], [240, 220]])).tolist()
        ends.append([env.step(mirror(np.float32([220, 230]))) for _ in range(5)][-1])
    (seen, reward, *_), (mirrored, mirrored_reward, *_) = ends
    assert 0.1 < reward == pytest.approx(mirrored_reward, abs=1e-3)
    for key, original in seen.items():
        if key in vectors:
            np.testing.assert_allclose(vectors[key](original), mirrored[key], atol=0.1)
        else:
            images = torch.from_numpy(np.stack([original, mirrored[key]])).movedim(-1, -3)
            flipped = augment.flip(images, torch.tensor([True, False]), *FLIPS[flips[key]])
            assert flipped.float().diff(dim=0).abs().mean() < images.float().diff(dim=0).abs().mean() / 2
