"""Login nodes limit each user's processes and memory."""

import random

import pytest

from sifman.base import threads
from tests.lab.images import Image, file, layer

LAYERS = [layer(file(f"part-{number}", random.Random(number).randbytes(3_000_000))) for number in range(5)]


@pytest.mark.parametrize("limit", ["-u 8", "-u 1", "-v 200000", "-v 500000", "-d 80000"])
def test_a_pull_makes_do_with_fewer_threads_and_gives_the_same_file(user, registry, limit):
    name = registry.push("test/limited:1", Image(LAYERS))
    user.shell(f"ulimit {limit}; exec {user.program[0]} pull --jobs 16 -o limited.sif {name}")
    user("pull", "-o", "free.sif", name, env={"SIFMAN_STORE": user.home / "other"})
    assert (user.home / "limited.sif").read_bytes() == (user.home / "free.sif").read_bytes()


def test_a_program_that_cannot_start_names_the_limit(user, image):
    done = user.shell(f"ulimit -u 1; exec {user.program[0]} run {image} true", status=125)
    assert "ulimit -u is 1" in done.stderr


def test_memory_that_runs_out_names_the_limit(user):
    hungry = (
        "from sifman.images import listing; listing.list_images = lambda session: bytes(1 << 30); "
        "from sifman.cli.main import main; main()"
    )
    done = user.shell(f"ulimit -v 500000; exec {user.program[0].with_name('python')} -c '{hungry}' ls", status=1)
    assert "out of memory" in done.stderr
    assert "ulimit -v is 500000" in done.stderr


@pytest.mark.parametrize("size", [0, 3])
def test_a_pool_gives_results_and_errors_with_or_without_threads(size):
    with threads.Pool(size) as pool:
        assert list(pool.map(abs, range(-50, 0))) == list(range(50, 0, -1))
        with pytest.raises(ZeroDivisionError):
            pool.submit(divmod, 1, 0).result()
