"""Reading windows from the replay buffer."""

import numpy as np

from lerobot_like.datasets.replay import ReplayBuffer
from lerobot_like.features import ACTION, IMAGE, STATE, pad_key


def test_the_final_row_is_an_observation_but_not_a_transition():
    buffer = ReplayBuffer(capacity=7)
    for first in 0, 10, 20:  # The third episode evicts the first, and wraps around the ring.
        values = first + np.arange(3)
        images = np.ones((3, 4, 5, 3), np.uint8) * values.astype(np.uint8)[:, None, None, None]
        buffer.add({STATE: values, ACTION: values, IMAGE: images})
    rows = buffer.rows_of(np.array([1, 2]))
    batch = buffer.read(rows, {STATE: range(3), ACTION: range(3), IMAGE: None})
    assert batch[STATE].tolist() == [[11, 12, 12], [20, 21, 22]]
    assert batch[pad_key(STATE)].tolist() == [[False, False, True], [False, False, False]]
    assert batch[ACTION].tolist() == [[11, 11, 11], [20, 21, 21]]
    assert batch[pad_key(ACTION)].tolist() == [[False, True, True], [False, False, True]]
    assert buffer.count_unpadded(ACTION, rows, range(3)) == 3
    assert batch[IMAGE].shape == (2, 3, 4, 5) and batch[IMAGE][:, 0, 0, 0].tolist() == [11, 20]
