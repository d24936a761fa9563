"""A verb for images that is given a package, and the other way round."""

import pytest


@pytest.mark.huge
def test_each_verb_points_to_its_counterpart(project, base):
    project("pull", base)
    project("add", "tiny")
    assert "try: sifman remove Tiny" in project("rm", "Tiny", status=1, code="not-stored").stderr
    assert "try: sifman lock --update tiny" in project("update", "tiny", status=1, code="not-stored").stderr
    assert f"try: sifman rm {base}" in project("remove", base, status=1).stderr
    assert "sifman remove" not in project("rm", "other", status=1, code="not-stored").stderr
    assert "sifman rm" not in project("remove", "other", status=1).stderr
