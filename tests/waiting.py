import time


def wait_for(condition, seconds=120, interval=0.001):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(interval)
    return result
