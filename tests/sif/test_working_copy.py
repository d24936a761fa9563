"""A working copy shows any stack, and its changes lead from the old stack to what the folder holds."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from sifman.base.threads import Pool
from sifman.sif.listing import BLOCK_SIZE
from sifman.sif.segment_file import append_description, read_segment_file
from sifman.sif.segments import PackOptions, pack_entries
from sifman.sif.stack import SegmentStack
from sifman.sif.working_copy import WorkingCopy
from tests.lab.trees import snapshot

CONTENTS = [b"", b"a", b"b", bytes(BLOCK_SIZE) + b"end", b"start" * 30_000 + bytes(2 * BLOCK_SIZE)]
PATHS = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
ACTIONS = {
    "write": lambda path, other, content: path.write_bytes(content),
    "mkdir": lambda path, other, content: path.mkdir(parents=True),
    "remove": lambda path, other, content: shutil.rmtree(path) if path.is_dir() else path.unlink(),
    "rename": lambda path, other, content: path.rename(other),
    "link": lambda path, other, content: os.link(path, other, follow_symlinks=False),
    "symlink": lambda path, other, content: path.symlink_to("nowhere" if content else "."),
    "chmod": lambda path, other, content: path.chmod(0o750),
}
STEPS = st.lists(
    st.lists(st.tuples(st.sampled_from(list(ACTIONS)), PATHS, PATHS, st.sampled_from(CONTENTS))), max_size=4
)


def files_in(copy):
    return {name: file._replace(names=None) for name, file in snapshot(copy.root, skip=set()).items()}


@given(STEPS, st.randoms())
def test_every_step_can_be_shown_again_in_any_order(tmp_path, steps, random):
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    (folder / "root").mkdir()
    stack, expected = SegmentStack(), [{}]
    with Pool(2) as pool:
        copy = WorkingCopy(folder / "root", pool)
        for number, actions in enumerate(steps):
            copy.await_next_tick()
            for action, path, other, content in actions:
                with suppress(OSError):
                    ACTIONS[action](copy.root / path, copy.root / other, content)
            append_description(pack_entries(copy.changes(), folder / f"{number}", pool, PackOptions()))
            stack.segments.append(read_segment_file(folder / f"{number}"))
            copy.adopt(stack)
            expected.append(files_in(copy))

        for count in [0, *random.sample(range(len(expected)), len(expected))]:
            earlier = SegmentStack(stack.segments[:count])
            copy.show(earlier, earlier.nodes())
            assert files_in(copy) == expected[count]


def test_a_segment_file_with_any_byte_changed_or_missing_is_not_used(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root/file").write_text("content")
    with Pool(1) as pool:
        append_description(
            pack_entries(WorkingCopy(tmp_path / "root", pool).changes(), tmp_path / "s", pool, PackOptions())
        )
    sound = (tmp_path / "s").read_bytes()
    entries = read_segment_file(tmp_path / "s").listing.entries
    assert [entry.path for entry in entries] == [b"file"]
    for index in range(len(sound)):
        (tmp_path / "s").write_bytes(sound[:index])
        assert read_segment_file(tmp_path / "s") is None
        (tmp_path / "s").write_bytes(sound[:index] + bytes([sound[index] ^ 1]) + sound[index + 1 :])
        damaged = read_segment_file(tmp_path / "s")
        if damaged:  # zlib has unused bits
            assert (damaged.listing.entries, index > len("content")) == (entries, True)
