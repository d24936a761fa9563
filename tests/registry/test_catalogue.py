"""The catalogue's patterns, against tags that the repositories have had."""

import pytest

from sifman.registry import catalogue
from sifman.registry.tags import matching


@pytest.mark.parametrize(
    ("name", "newest", "others"),
    [
        ("gromacs", "v2026.2", "v2023.3 v2025.3"),
        ("gromacs-hpc", "2022.3", "2020.2 2020.2-arm64 2021 2021.3 2022.1"),
        ("namd", "3.0.1", "2.13-multinode 3.0-alpha11 3.0-alpha3-singlenode-arm64"),
        ("quantum-espresso", "qe-7.3.1", "v6.7 qe-6.8 qe-7.0 qe-7.1"),
        ("relion", "5.0.0", "2.1.b1 3.0.8 3.1.2"),
        ("rapids", "26.02-cuda12-py3.12", "24.02-cuda12.0-py3.10 25.04-cuda12.8-py3.12 25.12-cuda13-py3.12"),
    ],
)
def test_a_bare_name_stands_for_the_newest_release(name, newest, others):
    assert matching(catalogue.load([])[name].tags, [*others.split(), newest])[0] == newest
