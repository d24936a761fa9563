import os

import pytest

from tests.lab.driver import stand_in_driver


@pytest.fixture
def node(sifman, tmp_path, apptainer):
    """Gives the node of `sifman` a driver, or another one."""
    if os.path.exists("/proc/driver/nvidia"):
        pytest.skip("this node has a real driver")
    sifman.env["PATH"] = f"{tmp_path}/driver/bin:{sifman.env['PATH']}"
    return lambda *facts, **more: stand_in_driver(tmp_path / "driver", *facts, **more)
