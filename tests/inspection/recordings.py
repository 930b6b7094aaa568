"""Small recordings with what is normal in real ones: pauses, noise, jitter in time, and a gripper that snaps shut."""

import numpy as np

from benchmarks.inspect.planting import ACTION, CAMERA, STATE

FPS = 20
JOINTS = ["shoulder", "elbow", "wrist", "gripper"]


def recording(count, seed=0, camera=False, lengths=(70, 100)):
    generator = np.random.default_rng(seed)
    return [episode(generator, int(generator.integers(*lengths)), camera) for _ in range(count)]


def episode(generator, length, camera):
    rows = np.arange(length)
    progress = (rows - generator.integers(length // 4)).clip(0)[:, None] / length
    arm = np.sin(progress * generator.uniform(5, 8, 3) + generator.uniform(0, 6, 3))
    action = np.column_stack([arm, rows > generator.uniform(0.4, 0.8) * length]).astype(np.float32)
    state = action + generator.normal(0, 0.002, action.shape).astype(np.float32)
    columns = {STATE: state, ACTION: action, "timestamp": (rows + generator.uniform(0, 0.3, length)) / FPS}
    if camera:
        stripes = 128 + 100 * np.sin(np.arange(16) / 2 + 40 * progress)
        columns[CAMERA] = np.broadcast_to(stripes[:, None, :, None], (length, 16, 16, 3)).astype(np.uint8)
    return columns
