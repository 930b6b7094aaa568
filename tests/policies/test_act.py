import math
import os

import pytest
import torch

from lerobot_like import InputError, load_policy
from lerobot_like.features import Feature
from lerobot_like.policies import ACTConfig
from lerobot_like.policies.networks import backbones
from lerobot_like.policies.storage import save_policy
from tests.helpers import TINY_ACT, random_batch, random_observation

STATE = {"observation.state": Feature("STATE", (3,))}
ENV_STATE = {"observation.environment_state": Feature("ENV", (5,))}
CAMERAS = {f"observation.images.{n}": Feature("VISUAL", (3, *size)) for n, size in [("a", (32, 48)), ("b", (40, 40))]}
ACTION = {"action": Feature("ACTION", (2,))}


def make_policy(inputs, **settings):
    return ACTConfig(**TINY_ACT | settings, input_features=inputs, output_features=ACTION).make()


def test_the_defaults_are_the_published_model():
    features = {
        "observation.state": Feature("STATE", (14,)),
        "observation.images.top": Feature("VISUAL", (3, 480, 640)),
    }
    config = ACTConfig().fitted_to(features | {"action": Feature("ACTION", (14,))}, "aloha")
    with torch.device("meta"):
        policy = config.make()
    assert sum(parameter.numel() for parameter in policy.parameters()) == 51_613_582  # As LeRobot counts it.
    assert backbones.timm_name(config.vision_backbone, config.pretrained_backbone_weights) == "resnet18.tv_in1k"


VARIANTS = [
    (STATE, {}),
    (ENV_STATE, {"use_vae": False}),
    (CAMERAS, {"pre_norm": True, "n_decoder_layers": 2, "feedforward_activation": "gelu"}),
    (STATE | ENV_STATE | CAMERAS, {"vision_backbone": "resnet18", "replace_final_stride_with_dilation": True}),
]


@pytest.mark.parametrize(("inputs", "settings"), VARIANTS)
def test_the_loss_runs_on_the_meta_device_and_reaches_every_parameter(inputs, settings):
    policy = make_policy(inputs, **settings)
    batch = {key: values.to("meta") for key, values in random_batch(policy).items()}
    loss = policy.to("meta")(batch)["loss"]
    loss.backward()
    assert loss.is_meta and loss.shape == ()
    assert all(parameter.grad is not None for parameter in policy.parameters())


@pytest.mark.parametrize(("inputs", "settings"), VARIANTS)
def test_every_input_changes_the_action(inputs, settings):
    policy = make_policy(inputs, **settings).eval()
    observation, other = random_observation(policy), random_observation(policy)
    action = policy.select_action(observation)
    for key in inputs:
        policy.reset()
        assert not torch.equal(policy.select_action(observation | {key: other[key]}), action)


def test_the_loss_is_the_mean_error_of_unpadded_steps_plus_the_weighted_kl():
    policy = make_policy(STATE, dropout=0.0)
    batch = random_batch(policy)
    mean, log_variance = policy.model.encode_latent(batch, batch["action"], batch["action_is_pad"])
    posterior = torch.distributions.Normal(mean, log_variance.exp().sqrt())
    predicted = policy.model(batch, posterior.loc + posterior.scale * batch["noise.latent"])
    l1 = (predicted - batch["action"])[~batch["action_is_pad"]].abs().mean()
    kl = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum(-1).mean()
    batch["action"][batch["action_is_pad"]] = 1000.0
    torch.testing.assert_close(policy(batch), {"loss": l1 + 10 * kl, "l1_loss": l1, "kld_loss": kl})


@pytest.mark.parametrize("mode", ["MEAN_STD", "MIN_MAX"])
def test_a_constant_column_is_centered_but_not_scaled(mode):
    policy = make_policy(STATE, normalization_mapping={"STATE": mode, "ACTION": mode}).eval()
    state = {"mean": [0, 0, 7], "std": [2, 2, 0], "min": [-2, -2, 7], "max": [2, 2, 7]}
    action = {"mean": [0, 3], "std": [1, 0], "min": [-1, 3], "max": [1, 3]}
    policy.normalizer.set_stats({"observation.state": state, "action": action})
    reading = torch.tensor([[1.0, -2.0, 7.5]])
    assert policy.normalizer.normalize("observation.state", reading).tolist() == [[0.5, -1.0, 0.5]]
    assert policy.select_action({"observation.state": reading})[0, 1] == 3


def test_n_action_steps_are_executed_before_the_next_observation():
    policy = make_policy(STATE, n_action_steps=3).eval()
    observation = random_observation(policy)
    needed, actions = [], []
    for _ in range(7):
        needed.append(policy.needs_observation)
        actions.append(policy.select_action(observation if needed[-1] else {}))
    assert needed == [True, False, False, True, False, False, True]
    torch.testing.assert_close(torch.stack(actions, dim=1), policy.model(observation)[:, [0, 1, 2, 0, 1, 2, 0]])


def test_temporal_ensembling_weighs_older_predictions_more():
    policy = make_policy(STATE, chunk_size=3, n_action_steps=1, temporal_ensemble_coeff=0.5).eval()
    chunks = []
    for step in range(6):
        observation = random_observation(policy)
        chunks.append(policy.model(observation))
        oldest_first = [chunks[made][:, step - made] for made in range(max(0, step - 2), step + 1)]
        weights = [math.exp(-0.5 * i) for i in range(len(oldest_first))]
        expected = sum(weight * each for weight, each in zip(weights, oldest_first, strict=True)) / sum(weights)
        torch.testing.assert_close(policy.select_action(observation), expected)


def test_a_saved_policy_acts_the_same_on_uint8_and_float_images(tmp_path):
    policy = make_policy(STATE | CAMERAS).eval()
    save_policy(tmp_path / "policy", policy.config, {k: v.contiguous() for k, v in policy.state_dict().items()})
    observation = random_observation(policy)
    as_floats = observation | {key: observation[key].double() / 255 for key in CAMERAS}
    torch.testing.assert_close(
        load_policy(tmp_path / "policy").select_action(as_floats), policy.select_action(observation)
    )


def test_a_missing_or_misshapen_input_is_named_in_the_error():
    with pytest.raises(InputError, match=r"observation.state as \(batch, 3\), but got \(4,\)"):
        make_policy(STATE).select_action({"observation.state": torch.zeros(4)})
    with pytest.raises(InputError, match=r"reads observation\.state"):
        make_policy(STATE).select_action({"state": torch.zeros(1, 3)})


@pytest.mark.slow
def test_pretrained_weights_load_by_name_and_batch_norm_stays_frozen():
    import timm

    try:
        published = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"the hub cannot be reached: {error}")
    policy = make_policy(CAMERAS, vision_backbone="resnet18", pretrained_backbone_weights="a1_in1k").train()
    policy.load_pretrained_parts()
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(policy.model.backbone(images), published.forward_features(images), atol=1e-4, rtol=1e-4)
    assert not any("bn" in name for name, _ in policy.named_parameters())
