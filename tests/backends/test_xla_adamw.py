import pytest
import torch

from lerobot_like.backends import OptimizerConfig, optimizers
from lerobot_like.backends.xla.adamw import TraceableAdamW


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.99, 0.99999), (0.0, 0.0)])
def test_the_traceable_adamw_matches_torchs_in_fp64(betas):
    config = OptimizerConfig(lr=1e-3, betas=betas, weight_decay=0.1)
    parameters = {"used": torch.zeros(1000), "unused": torch.zeros(1000)}
    optimizer = optimizers.make_optimizer(parameters, config, {}, TraceableAdamW)
    for parameter in parameters.values():
        optimizer.state[parameter] = optimizers.initial_state(config, parameter)
    expected = torch.zeros(1000, dtype=torch.float64)
    reference = torch.optim.AdamW([expected], betas=betas, weight_decay=0.1)

    for lr in 1e-3, 0.0, 2e-3, 1e-3, 1e-3:
        parameters["used"].grad = torch.rand(1000) + 0.5
        expected.grad = parameters["used"].grad.double()
        for each in optimizer, reference:
            each.param_groups[0]["lr"] = lr
            each.step()
        torch.testing.assert_close(parameters["used"].double(), expected, rtol=1e-6, atol=0)
    assert not parameters["unused"].any()
    assert optimizer.state[parameters["unused"]]["step"] == 0
