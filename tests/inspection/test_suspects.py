"""Which episodes are suspect, judged from arrays in memory."""

import numpy as np
import pytest

from benchmarks.inspect.planting import ACTION, CAMERA, CAMERA_FAULTS, COLUMN_FAULTS, KINDS, STATE, plant_faults
from lerobot_like.inspection.measures import CameraWatcher
from lerobot_like.inspection.suspects import SuspectFinder
from tests.inspection.recordings import FPS, JOINTS, recording


def findings(episodes):
    finder = SuspectFinder(FPS)
    for index, episode in enumerate(episodes):
        columns = {"task_index": np.zeros(1)} | {key: values for key, values in episode.items() if key != CAMERA}
        finder.add_columns(index, columns, {STATE: JOINTS, ACTION: JOINTS})
        if CAMERA in episode:
            watcher = CameraWatcher()
            for frame in episode[CAMERA]:
                watcher.add(frame)
            finder.add_camera(index, CAMERA, watcher)
    return finder.findings()


def reasons(episodes):
    return {episode: "; ".join(each.reason for each in found) for episode, found in findings(episodes).items()}


@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_a_sound_recording_has_no_suspect(count):
    assert reasons(recording(count, seed=count, camera=count < 40)) == {}


@pytest.mark.parametrize("fault", COLUMN_FAULTS + CAMERA_FAULTS)
def test_the_same_fault_in_two_of_five_episodes_is_found(fault):
    sound = recording(5, camera=fault in CAMERA_FAULTS)
    episodes, planted = plant_faults(sound, [fault] * 2, np.random.default_rng(1), 2 * np.pi)
    found = findings(episodes)
    assert found.keys() == planted.keys()
    assert all(KINDS[fault] in [each.kind for each in found[episode]] for episode in planted)


def test_a_reason_names_the_joint_and_the_frames():
    episodes = recording(12)
    episodes[1][ACTION][40:60] = episodes[1][ACTION][40]
    episodes[2][STATE][50:, 1] += 2 * np.pi
    episodes[3][STATE][20:66, 2] = episodes[3][STATE][20:66, 2].mean()
    episodes[4]["timestamp"][30:] -= 2
    episodes[5][ACTION][7, 0] = np.nan
    episodes[6][STATE] = episodes[6][STATE] / 100
    episodes[7][STATE][0, 0] += 30
    expected = {
        1: "the action is frozen in frames 40 to 59",
        2: "elbow of the state wraps around by 6.2",
        3: "wrist of the state is frozen in frames 20 to 65",
        4: "time goes back by",
        5: "the action has NaN or infinite values in frame 7",
        6: "the state barely moves",
        7: "shoulder of the state jumps by 30 at frame 1",
    }
    found = reasons(episodes)
    assert found.keys() == expected.keys()
    assert all(expected[episode] in found[episode] for episode in expected), found


def test_a_long_pause_at_the_start_and_a_gripper_that_few_episodes_use_are_normal():
    episodes = recording(8)
    for episode in episodes[1:]:
        episode[STATE][:, 3] -= episode[ACTION][:, 3]
        episode[ACTION][:, 3] = 0
    episodes[2] = {key: np.concatenate([values[[0] * 40], values]) for key, values in episodes[2].items()}
    episodes[2]["timestamp"] = np.arange(len(episodes[2][ACTION])) / FPS
    assert reasons(episodes) == {}


def test_what_every_episode_does_is_normal():
    episodes = recording(6, camera=True, lengths=(90, 91))
    for episode in episodes:
        episode[ACTION][65:] = episode[ACTION][65]
        episode[CAMERA][:2] = 0
        episode["timestamp"][10:] += 1
    assert reasons(episodes) == {}
    episodes[4][ACTION][40:] = episodes[4][ACTION][40]
    assert reasons(episodes) == {4: "the action is frozen in frames 40 to 89"}


def test_a_camera_that_fails_in_most_episodes_is_found_in_each():
    episodes = recording(5, camera=True)
    for episode in episodes[2:]:
        episode[CAMERA][:] = 0
    assert list(findings(episodes)) == [2, 3, 4]


def test_trimmed_and_rounded_copies_are_repeats_but_a_shared_start_is_not():
    episodes = recording(8, lengths=(90, 91))
    episodes[0] = {key: values[10:] for key, values in episodes[5].items()}
    episodes[6] = episodes[2] | {key: episodes[2][key].round(4) for key in (STATE, ACTION)}
    episodes[7] = {key: values.copy() for key, values in episodes[3].items()}
    for key in STATE, ACTION:
        episodes[7][key][50:, :3] += np.linspace(0, 0.3, 40)[:, None]
    assert reasons(episodes) == {0: "repeats episode 5", 6: "repeats episode 2 almost exactly"}


def test_each_task_has_its_own_usual_length():
    quick = [episode | {"task_index": np.ones(1)} for episode in recording(5, seed=1, lengths=(40, 50))]
    episodes = recording(9, lengths=(200, 220)) + quick
    assert reasons(episodes) == {}
    assert list(findings([episode | {"task_index": np.zeros(1)} for episode in episodes])) == [9, 10, 11, 12, 13]


@pytest.mark.parametrize("length", [1, 2, 3])
def test_an_episode_of_very_few_frames_is_only_short(length):
    episodes = recording(5, camera=True)
    episodes[0] = {key: values[:length] for key, values in episodes[0].items()}
    assert [(each.episode, each.kind) for found in findings(episodes).values() for each in found] == [(0, "short")]


def test_columns_under_other_keys_are_judged_too():
    episodes = recording(5)
    episodes[3][ACTION][30:] = episodes[3][ACTION][30]
    split = [
        {"state": each[STATE], "action.arm": each[ACTION][:, :3], "action.hand": each[ACTION][:, 3]}
        | {"timestamp": each["timestamp"]}
        for each in episodes
    ]
    assert list(findings(split)) == [3]


def test_a_keyframe_does_not_end_a_stuck_stretch():
    episodes = recording(5, camera=True)
    frames = episodes[1][CAMERA]
    frames[30:66] = frames[30]
    for index, keyframe in enumerate(range(36, 66, 6)):
        frames[keyframe:66, index, 3] -= 20
    assert reasons(episodes) == {1: f"{CAMERA} is stuck in frames 30 to 65"}


def test_an_unnamed_switch_that_two_episodes_use_is_normal_but_two_jumps_of_a_moving_joint_are_not():
    episodes = recording(8)
    for episode in episodes[2:]:
        episode[STATE][:, 3] -= episode[ACTION][:, 3]
        episode[ACTION][:, 3] = 0
    episodes[4][STATE][40:, 1] += 20
    episodes[5][STATE][50:, 1] += 20
    unnamed = [{"state": each[STATE], "actions": each[ACTION], "timestamp": each["timestamp"]} for each in episodes]
    assert list(findings(unnamed)) == [4, 5]
