import io
from fractions import Fraction

import av
import numpy as np

from lerobot_like.utils.video import VideoEncoder


def test_a_dataset_video_keeps_its_frames_colours_and_rate_at_an_odd_size():
    colours = np.random.default_rng(0).integers(30, 226, (5, 3))
    frames = np.stack([np.full((9, 15, 3), colour, np.uint8) for colour in colours])
    encoder = VideoEncoder.for_dataset(30000 / 1001)
    for frame in frames:
        encoder.add(frame)
    with av.open(io.BytesIO(encoder.finish())) as container:
        decoded = list(container.decode(video=0))
    assert [frame.pts * frame.time_base for frame in decoded] == [index * Fraction(1001, 30000) for index in range(5)]
    np.testing.assert_allclose([frame.to_ndarray(format="rgb24").astype(int) for frame in decoded], frames, atol=4)
