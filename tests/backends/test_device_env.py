import pytest

from lerobot_like import InputError
from lerobot_like.backends.device_env import cuda_index
from lerobot_like.runtime.launcher import World


def test_every_rank_of_a_second_host_gets_its_own_gpu():
    worlds = [World(rank=4 + index, size=8, local_rank=index, local_size=4) for index in range(4)]
    assert [cuda_index(None, world, n_gpus=4) for world in worlds] == [0, 1, 2, 3]


@pytest.mark.parametrize(("requested", "n_gpus", "message"), [(None, 1, "--num_processes=1"), (0, 2, "share cuda:0")])
def test_two_ranks_cannot_share_a_gpu(requested, n_gpus, message):
    with pytest.raises(InputError, match=message):
        cuda_index(requested, World(rank=0, size=2, local_rank=0, local_size=2), n_gpus)
