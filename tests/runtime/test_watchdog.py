from lerobot_like.runtime.watchdog import Report, diagnose

WAITING = Report(1, 99, "waiting", may_wait=True, location="barrier", is_in_collective=True)


def test_a_rank_may_wait_for_one_that_is_making_progress():
    busy = Report(1, 0, "caching", may_wait=True)
    assert diagnose({0: WAITING, 1: busy}, {0: 0, 1: 0}, limit_s=10) is None


def test_when_all_are_idle_the_one_outside_a_collective_is_blamed():
    stuck = Report(1, 99, "training", may_wait=True, location="sleep")
    assert diagnose({0: WAITING, 1: stuck}, {0: 0, 1: 0}, limit_s=10) == "rank 1 stalled while training, in sleep"


def test_a_silent_rank_is_blamed_before_those_that_wait_for_it():
    assert diagnose({0: WAITING}, {0: 0, 1: 11}, limit_s=10).startswith("rank 1 stopped answering")
