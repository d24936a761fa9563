"""The relocation for an old py-rattler, compared with what a new one does itself."""

import pytest

from sifman.base import rattler
from sifman.base.conda_relocation import relocate
from sifman.base.conda_solver import SolverTarget
from tests.lab.errors import fails


def files_in(prefix):
    files = (path for path in prefix.rglob("*") if path.is_file() and path.parent.name != "conda-meta")
    return {path.relative_to(prefix): (path.stat().st_mode, hash(path.read_bytes())) for path in files}


@pytest.mark.huge
def test_programs_scripts_and_entry_points_are_those_of_rattler(conda_channel, tmp_path):
    options = {"channels": [conda_channel], "cache": tmp_path / "cache"}
    target = SolverTarget(prefix="/opt/environment", glibc="2.36", cuda=None)
    rattler.install(["pip"], tmp_path / "theirs", target=target, **options)
    rattler.install(["pip"], tmp_path / "ours", **options)
    assert files_in(tmp_path / "ours") != files_in(tmp_path / "theirs")
    relocate(tmp_path / "ours", target.prefix)
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "theirs")


def test_a_longer_path_does_not_fit_into_a_program(tmp_path):
    with fails("conda-failed", tmp_path):
        relocate(tmp_path, f"{tmp_path}/longer")
