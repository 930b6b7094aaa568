import pytest
import torch

from lerobot_like.backends import optimizers
from lerobot_like.backends.config import OptimizerConfig


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.99, 0.99999), (0.0, 0.0)])
def test_the_traceable_adamw_takes_the_steps_that_torchs_does_in_fp64(betas):
    torch.manual_seed(0)
    config = OptimizerConfig(lr=1e-3, betas=betas, weight_decay=0.1)
    ours, unused = torch.zeros(2, 1000).unbind()
    exact = ours.double()
    optimizer = optimizers.make_optimizer({"ours": ours, "unused": unused}, config, {}, is_traced=True)
    for parameter in ours, unused:
        optimizer.state[parameter] = optimizers.new_slots(config, parameter)
    reference = torch.optim.AdamW([exact], betas=betas, weight_decay=0.1)
    for rate in 1e-3, 0.0, 2e-3, 1e-3, 1e-3:
        ours.grad = torch.rand(1000) + 0.5
        exact.grad = ours.grad.double()
        for each in optimizer, reference:
            each.param_groups[0]["lr"] = rate
            each.step()
        torch.testing.assert_close(ours.double(), exact, rtol=1e-6, atol=0)
    assert not unused.any() and optimizer.state[unused]["step"] == 0
