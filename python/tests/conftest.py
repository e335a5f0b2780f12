"""These tests need two mounts of one volume. `make test-mount ONLY=python` makes them, and runs the tests."""

import os
import re
import tempfile
import urllib.request
from pathlib import Path

import pytest


@pytest.fixture
def volume():
    """A new folder on the first mount."""
    return Path(tempfile.mkdtemp(dir=os.environ["FIRST_MOUNT"]))


@pytest.fixture
def elsewhere(volume):
    """The same folder, on another node's mount."""
    return Path(os.environ["SECOND_MOUNT"], volume.name)


@pytest.fixture(params=["volume", "tmp_path"])
def folder(request):
    """A folder on a volume, and then one on an ordinary file system."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def counted():
    """Gives how much some of the first mount's metrics have risen since the test began."""

    def series():
        with urllib.request.urlopen(
            f"http://{os.environ['FIRST_METRICS']}/metrics"
        ) as reply:
            lines = [
                line.rsplit(" ", 1)
                for line in reply.read().decode().splitlines()
                if line[0] != "#"
            ]
        return {name: float(value) for name, value in lines}

    before = series()
    return lambda pattern: sum(
        value - before.get(name, 0)
        for name, value in series().items()
        if re.search(pattern, name)
    )
