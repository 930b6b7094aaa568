"""Planting faults in an episode: a dict of arrays with one row for each frame, cameras included."""

import numpy as np

STATE, ACTION, CAMERA = "observation.state", "action", "observation.images.camera"
COLUMN_FAULTS = ("short", "frozen action", "frozen state", "jump", "spike", "wrap", "gap", "repeat")
CAMERA_FAULTS = ("black camera", "stuck camera")
# The `kind` that inspect must report for each.
KINDS = {fault: fault for fault in COLUMN_FAULTS + CAMERA_FAULTS}
KINDS |= {"frozen action": "frozen", "frozen state": "frozen", "spike": "jump", "wrap": "jump"}


def plant_faults(episodes, faults, generator, full_turn):
    """Return the episodes with each fault planted in another one, and the fault of each of those."""
    order = generator.permutation(len(episodes)).tolist()
    planted = dict(zip(order, faults, strict=False))
    untouched = order[len(faults) :]
    ranges = {key: np.ptp(np.concatenate([each[key] for each in episodes]), axis=0) for key in (STATE, ACTION)}
    median_length = np.median([len(each[ACTION]) for each in episodes])
    result = list(episodes)
    for index, fault in list(planted.items()):
        if fault == "repeat":
            original = untouched.pop()
            result[index] = episodes[original]
            del planted[index]
            planted[max(index, original)] = fault  # The two are the same, and the later one counts as the copy.
        elif fault == "short":
            length = max(2, int(median_length * generator.uniform(0.02, 0.3)))
            result[index] = {key: values[:length] for key, values in episodes[index].items()}
        else:
            result[index] = {key: values.copy() for key, values in episodes[index].items()}
            _damage(result[index], fault, generator, ranges, full_turn)
    return result, planted


def _damage(episode, fault, generator, ranges, full_turn):
    length = len(episode[ACTION])
    # A stretch covers 15 to 100% of the episode, and starts in its first half, where every recording has motion.
    start = 0 if generator.random() < 0.15 else int(generator.integers(length // 2))
    stretch = slice(start, length if generator.random() < 0.3 else start + int(length * generator.uniform(0.15, 0.5)))
    row = int(generator.integers(2, length - 2))
    if fault in ("frozen action", "frozen state", "stuck camera"):
        key = {"frozen action": ACTION, "frozen state": STATE, "stuck camera": CAMERA}[fault]
        episode[key][stretch] = episode[key][start]
    elif fault == "black camera":
        episode[CAMERA][stretch] = generator.integers(0, 5, episode[CAMERA].shape[1:])
    elif fault == "gap":
        episode["timestamp"][row:] += generator.uniform(0.5, 3)
    else:
        key = STATE if fault == "wrap" else (STATE, ACTION)[generator.integers(2)]
        # A jump is half to twice the joint's range, in a joint that has a range to speak of and is not a switch.
        is_continuous = np.array([len(np.unique(column)) > 5 for column in episode[key].T])
        joint = generator.choice(
            np.flatnonzero(is_continuous & (ranges[key] > 0.1 * np.median(ranges[key][is_continuous])))
        )
        size = full_turn if fault == "wrap" else ranges[key][joint] * generator.uniform(0.5, 2)
        episode[key][row : row + 1 if fault == "spike" else length, joint] += size * generator.choice([-1, 1])
