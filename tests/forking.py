"""Ranks and commands forked from a process that has the libraries loaded, which spares each some five seconds.

The cluster tests, and those that start `python -m pipeline`, still start their ranks as users' are started.
"""

import multiprocessing
import os
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext, ForkServerProcess

import pytest

PLANTED = []
"""Functions of a MonkeyPatch, which each new process applies to itself."""


class Process(ForkServerProcess):
    """It takes the environment and the output of the test, and not those that the server began with."""

    def start(self):
        self.environment, self.planted = dict(os.environ), list(PLANTED)
        self.outputs = [Connection(os.dup(descriptor)) for descriptor in (1, 2)]  # a Connection can be pickled
        super().start()
        for output in self.outputs:
            output.close()

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        for descriptor, output in enumerate(self.outputs, start=1):
            os.dup2(output.fileno(), descriptor)
        for plant in self.planted:
            plant(pytest.MonkeyPatch())
        super().run()


class Context(ForkServerContext):
    Process = Process


multiprocessing.set_forkserver_preload(["tests.preload"])
CONTEXT = Context()
