"""Flow matching, and what it shares with Diffusion."""

import itertools
import sys

import numpy as np
import pytest
import torch

from lerobot_like import InputError
from lerobot_like.backends.blocks import find_blocks
from lerobot_like.config.train import TrainConfig
from lerobot_like.features import Feature
from lerobot_like.fitting.suitability import check_settings
from lerobot_like.policies import FlowConfig
from lerobot_like.policies.common.episode_noise import EpisodeNoise
from tests.helpers import random_batch, random_observation, run_apart, tiny_policy

STATE = {"observation.state": [3]}
DENOISERS = ["mlp", "transformer", "unet"]
SMALL = {"hidden_dim": 16, "cond_dim": 12, "down_dims": [16, 24], "n_groups": 2}


@pytest.mark.parametrize(
    ("sampler", "target"), list(itertools.product(["DDPM", "DDIM"], ["epsilon", "sample", "v_prediction"]))
)
def test_diffusions_sampler_gives_the_bits_of_diffusers(sampler, target):
    cases = [("squaredcos_cap_v2", 20, [4, 5, 6], True), ("linear", 7, None, False), ("scaled_linear", 1, None, True)]
    for schedule, n_steps, seeds, clip in cases:
        settings = {"noise_scheduler_type": sampler, "prediction_type": target, "clip_sample": clip, "horizon": 6}
        policy = tiny_policy("diffusion", STATE, beta_schedule=schedule, num_inference_steps=n_steps, **settings).eval()
        inputs = policy.normalized_inputs(random_observation(policy))
        with torch.no_grad():
            torch.manual_seed(0)
            ours = policy.predict_chunk([inputs] * 2, EpisodeNoise(seeds)).actions
            torch.manual_seed(0)
            noise, cond = EpisodeNoise(seeds), inputs["observation.state"].repeat(1, 2)
            sample = noise.normal(cond, 6, 2)
            for timestep in policy._scheduler.timesteps.tolist():
                prediction = policy.unet(sample, torch.full((3,), timestep), cond)
                sample = policy._scheduler.step(prediction, timestep, sample, generator=noise.generators).prev_sample
        assert torch.equal(ours, sample[:, 1:])


@pytest.mark.parametrize("denoiser", DENOISERS)
def test_flows_defaults_are_small_with_a_camera_and_take_ten_passes(denoiser):
    features = {"observation.image": Feature("VISUAL", (3, 60, 80)), "observation.state": Feature("STATE", (14,))}
    settings = {} if denoiser == "mlp" else {"denoiser": denoiser}
    config = FlowConfig(**settings).fitted_to(features | {"action": Feature("ACTION", (14,))}, "")
    policy, passes, encodings = config.make().eval(), [], []
    assert sum(parameter.numel() for parameter in policy.parameters()) < 5e6
    assert config.image_sizes("observation.image") == ((60, 80), (60, 80))
    getattr(policy, denoiser).register_forward_hook(lambda *_: passes.append(1))
    policy.cond_encoder.register_forward_hook(lambda *_: encodings.append(1))
    policy.select_action(random_observation(policy, 1))
    assert (len(passes), len(encodings)) == (10, 1)


@pytest.mark.parametrize("kind", ["flow", "diffusion"])
@pytest.mark.parametrize("denoiser", DENOISERS)
def test_the_loss_reaches_every_parameter_and_checkpointing_does_not_change_it(kind, denoiser):
    gradients = []
    for checkpointing in False, True:
        torch.manual_seed(0)
        settings = SMALL | {"denoiser": denoiser, "dropout": 0.2, "gradient_checkpointing": checkpointing}
        policy = tiny_policy(kind, STATE, **settings)
        policy(random_batch(policy))["loss"].backward()
        gradients.append({name: parameter.grad for name, parameter in policy.named_parameters()})
    assert all(gradient.any() for gradient in gradients[0].values())
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("denoiser", ["mlp", "transformer"])
def test_fsdp_finds_each_residual_block(denoiser):
    policy = tiny_policy("flow", STATE, denoiser=denoiser)
    assert find_blocks(policy) == list(policy.denoiser.trunk.blocks)


@pytest.mark.parametrize("n_steps", [1, 4])
def test_flows_loss_is_zero_for_the_velocity_that_leads_its_sampler_to_the_actions(n_steps):
    policy = tiny_policy("flow", STATE, num_inference_steps=n_steps)
    batch = random_batch(policy)
    batch["noise.timestep"] = torch.tensor([0.2, 0.5, 0.7, 1.0])

    def ideal(module, inputs, output):
        x_t, percent, _ = inputs
        return (x_t - batch["action"]) / (percent[:, None, None] / 100) + error

    policy.mlp.register_forward_hook(ideal)
    for error in 0.5, 0.0:
        assert policy(batch)["loss"].item() == pytest.approx(error**2, abs=1e-6)
    chunk = policy.predict_action_chunk({"observation.state": batch["observation.state"]})
    torch.testing.assert_close(chunk, batch["action"][:, 1:])


@pytest.mark.parametrize(("settings", "mean"), [({}, 1 / 3), ({"time_sampling_beta_alpha": 6}, 3 / 4)])
def test_flows_training_times_favour_clean_chunks_unless_a_flag_says_otherwise(settings, mean):
    times = FlowConfig(**settings).draw_timesteps(np.random.default_rng(0), 10_000)
    assert times.mean() == pytest.approx(mean, abs=0.01) and 0 <= times.min() < times.max() <= 1


def test_only_the_chosen_denoisers_sizes_are_checked():
    FlowConfig(horizon=9, hidden_dim=30)
    with pytest.raises(InputError, match="horizon=9 cannot be halved"):
        FlowConfig(horizon=9, denoiser="unet")
    with pytest.raises(InputError, match=r"hidden_dim=30 must be a multiple of --policy\.num_heads=4"):
        FlowConfig(hidden_dim=30, denoiser="transformer")


def test_the_sizes_of_another_denoiser_are_warned_of(capsys):
    check_settings(FlowConfig(down_dims=(16,), hidden_dim=8), TrainConfig(), None)
    assert capsys.readouterr().err == "warning: --policy.down_dims is unused with --policy.denoiser=mlp.\n"


@pytest.mark.slow
def test_flow_does_not_import_diffusers():
    code = "import sys, lerobot_like.policies.flow.policy; sys.exit('diffusers' in sys.modules)"
    run_apart([sys.executable, "-c", code])
