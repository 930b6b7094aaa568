import pytest

from lerobot_like.config.load import resolve_train
from lerobot_like.config.merge import describe_preset
from lerobot_like.config.validate import check_train
from tests.helpers import TINY, logged, read_json, run_here


@pytest.mark.parametrize("n_gpus", [1, 4, 8])
@pytest.mark.slow
def test_a_gpu_preset_gives_each_gpu_enough_work_and_steps_when_shrunk(toy_data, tmp_path, n_gpus):
    name = f"act-aloha-transfer-cube-{n_gpus}gpu"
    assert "Not yet run" in describe_preset(name)
    config, _ = resolve_train({"preset": name})
    check_train(config, n_gpus)
    published, _ = resolve_train({"preset": "act-aloha-transfer-cube"})
    assert (config.num_processes, config.batch_size, config.policy.device) == (n_gpus, 32 * n_gpus, "cuda")
    assert config.steps * config.batch_size >= published.steps * published.batch_size
    scaled_lr = published.full_optimizer().lr * (config.batch_size / published.batch_size) ** 0.5
    assert config.full_optimizer().lr == pytest.approx(scaled_lr, rel=0.01)

    shrunk = [*TINY, "--num_processes=1", "--batch_size=4", "--steps=1", "--log_freq=1", "--env=null"]
    assert run_here("train", f"--preset={name}", *shrunk, f"--dataset.root={toy_data}", f"--output_dir={tmp_path}") == 0
    assert logged(tmp_path, "lr") == [(1, pytest.approx(config.optimizer.lr / 500))]
    info = read_json(tmp_path / "run.json")
    assert (info["precision"], info["config"]["dataset"]["on_device"]) == ("bf16", True)
