"""Failures that are shown as a sentence, with no traceback."""

import time
from collections.abc import Callable, Iterable


class UserError(Exception):
    """The request or its input is wrong, so trying again cannot help. The message names the cause and the fix."""

    is_users_mistake = True


class Fault(Exception):
    """The machine, the storage or the arithmetic failed under a valid request."""


class RankLost(Fault):
    """A rank's process ended without reporting a result or an error."""


class FastPathFailed(Fault):
    """The kernels, the CUDA graphs or the compiler failed or were wrong, so plain PyTorch may still work."""


class Stopped(BaseException):
    """A signal asked the work to end. Like KeyboardInterrupt, it must pass through libraries' `except Exception`."""

    def __str__(self) -> str:
        return "Stopped on request. The same command goes on from what was saved."


def is_users_mistake(error: BaseException) -> bool:
    """Packages that may not import this one mark their errors with the attribute."""
    return getattr(error, "is_users_mistake", False) or isinstance(error, PermissionError | NotADirectoryError)


def likeliest_cause(failures: list[BaseException]) -> BaseException:
    """Pick the cause from ranks' failures, earliest first. When one rank fails, its peers' collectives fail too."""
    certain = (each for each in failures if is_users_mistake(each) or isinstance(each, FastPathFailed))
    return next(certain, min(failures, key=is_of_a_collective))


def is_of_a_collective(error: BaseException) -> bool:
    """Return whether a collective raised this. A CUDA error that only surfaced in a collective does not count."""
    is_distributed = type(error).__module__.startswith("torch.distributed") or "/gloo/" in str(error)
    return is_distributed and "cuda error" not in str(error).lower()


def exit_status(error: BaseException) -> int:
    return 2 if is_users_mistake(error) else 143 if isinstance(error, Stopped) else 1


def explain(error: BaseException) -> str:
    if isinstance(error, PermissionError | NotADirectoryError):
        return f"{error.filename}: {error.strerror}. Choose another path."
    return str(error) if is_expected(error) else f"{type(error).__name__}: {error}"


def is_expected(error: BaseException) -> bool:
    """Return whether the error's message is enough. Any other failure is shown with its traceback."""
    return is_users_mistake(error) or isinstance(error, Fault | Stopped | OSError)


def retry[Result](call: Callable[[], Result], on: type[Exception], waits: Iterable[float]) -> Result:
    """If `call` raises `on`, try it again after each of the `waits`, in seconds. The last try's error is raised."""
    for seconds in waits:
        try:
            return call()
        except on:
            time.sleep(seconds)
    return call()
