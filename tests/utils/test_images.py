import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lerobot_like.utils import images

SIZES = st.tuples(st.integers(1, 12), st.integers(1, 12))
CORNERS = st.lists(st.tuples(st.integers(-4, 12), st.integers(-4, 12)), min_size=1, max_size=3)


@given(SIZES, SIZES, CORNERS)
def test_a_crop_is_a_slice_of_the_image_with_replicate_padding(image_size, crop_size, corners):
    batch = torch.rand(len(corners), 3, *image_size, generator=torch.Generator().manual_seed(0))
    pad = 24
    padded = F.pad(batch, (pad,) * 4, mode="replicate")
    crops = images.crop(batch, torch.tensor(corners), crop_size)
    for crop, image, (top, left) in zip(crops, padded, corners, strict=True):
        assert torch.equal(crop, image[:, pad + top :, pad + left :][:, : crop_size[0], : crop_size[1]])


@given(SIZES, SIZES)
def test_resizing_matches_pillows_antialiased_bilinear_filter(image_size, size):
    image = np.random.default_rng(0).integers(256, size=(*image_size, 3), dtype=np.uint8)
    channels = [Image.fromarray(image[..., channel].astype(np.float32)) for channel in range(3)]
    expected = np.stack([channel.resize(size[::-1], Image.Resampling.BILINEAR) for channel in channels], axis=-1)
    resized = images.resize_uint8(image, size)
    assert resized.dtype == np.uint8
    np.testing.assert_allclose(resized, expected, atol=0.501)
