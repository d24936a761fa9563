"""Presets, and the libraries that they and `--nv` bring. The libraries are small, but the loader is the real one."""

import json
import os
import shutil
from pathlib import Path

import pytest

import sifman as api
from sifman.container.presets.files import default_presets, named_presets
from sifman.container.presets.on_node import find_on_node
from sifman.libraries import mpi
from sifman.libraries.image import ImageLibraries, list_library_files
from sifman.libraries.node import library_at
from sifman.libraries.swap import plan_swap
from sifman.sif.sandbox_contents import SandboxContents
from tests.lab import software
from tests.lab.errors import fails
from tests.lab.images import Image, file, layer, symlink
from tests.lab.libraries import library, library_for_newer_glibc, program
from tests.lab.modules import LMOD, shell_with


@pytest.fixture
def preset(home):
    def write(text, name="mpi", folder=home / ".config/sifman"):
        (folder / "presets").mkdir(parents=True, exist_ok=True)
        (folder / f"presets/{name}.toml").write_text(text)

    return write


@pytest.fixture
def root(tmp_path):
    """The folder of an image that has this machine's C library."""
    (tmp_path / "root/lib").mkdir(parents=True)
    libc = next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libc.so" in line)
    shutil.copy(libc, tmp_path / "root/lib/libc.so.6")
    return tmp_path / "root"


@pytest.fixture
def as_image(registry, root):
    def push(*layers, **config):
        paths = [path for path in sorted(root.rglob("*")) if not path.is_dir()]
        members = [
            symlink(name, os.readlink(path)) if path.is_symlink() else file(name, path.read_bytes(), 0o755)
            for path in paths
            for name in [str(path.relative_to(root))]
        ]
        image = Image([*(layers or [software.busybox()]), software.libc(), layer(*members)], config)
        return registry.push(f"test/libraries:{image.digest[-12:]}", image)

    return push


def swap_into(root, *paths):
    contents, listed = SandboxContents(root), [library_at(str(path)) for path in paths]
    image = ImageLibraries(contents, {}, listed[0].machine, lambda: list_library_files(contents))
    return plan_swap(listed, image, os.environ)


# The files.


def test_the_users_preset_outranks_the_sites_and_names_are_forgiving(preset, tmp_path, monkeypatch):
    monkeypatch.setenv("SIFMAN_SITE_CONFIG", str(tmp_path / "site/config.toml"))
    preset('env = { A = "site" }', folder=tmp_path / "site")
    preset("ENV = { B = 1 }\nDefault = true", name="NCCL", folder=tmp_path / "site")
    preset('env = { A = "own" }')
    assert [found.env for found in named_presets(["MPI, nccl.toml"], os.environ)] == [{"A": "own"}, {"B": "1"}]
    assert [found.name for found in default_presets([], os.environ)] == ["nccl"]
    assert default_presets(["nccl"], os.environ) == default_presets(["none"], os.environ) == []
    with fails("no-such-preset", "mpj", "mpi, nccl"):
        named_presets(["mpj"], os.environ)


@pytest.mark.parametrize(
    ("text", "code", "fact"),
    [
        ("libraries = [1]", "invalid-preset", "'libraries'"),
        ('default = "yes"', "invalid-preset", "'default'"),
        ('env = { "A B" = "1" }', "invalid-variable", "A B"),
        ("libraries = [", "invalid-toml", "line 1"),
    ],
)
def test_a_faulty_preset_fails_only_the_starts_that_name_it(preset, text, code, fact, caplog):
    preset(text)
    with fails(code, "mpi.toml", fact):
        named_presets(["mpi"], os.environ)
    assert default_presets([], os.environ) == []
    assert fact in caplog.text


@pytest.mark.parametrize(
    ("text", "fact"),
    [
        ('libraries = ["/nowhere/libmpi.so.12"]', "is not on this node"),
        ('libraries = ["./mpi.toml"]', "is no shared library"),
        ('module = "mpi/9"', "mpi/9"),
    ],
)
def test_what_the_node_lacks_is_named(preset, text, fact):
    preset(text)
    with fails("preset-unusable", fact):
        find_on_node(*named_presets(["mpi"], os.environ), os.environ)


def test_a_module_gives_the_paths_and_a_missing_bind_is_passed_over(preset, tmp_path):
    shell_with("lmod")
    found = library(tmp_path / "sw/lib/libmpi.so.12.1", "send", "node")
    plugin = library(tmp_path / "sw/net/libnet.so.1", "net", "node")
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules/mpi").write_text(f"#%Module\nsetenv SW {tmp_path}/sw\nsetenv LD_LIBRARY_PATH {found.parent}\n")
    preset('module = "mpi"\nlibraries = ["libmpi.so.12", "$SW/net/*.so.*"]\nbinds = ["$SW:/sw:ro", "/no/spool"]')
    lmod = {"LMOD_CMD": str(Path(LMOD).parents[1] / "libexec/lmod"), "MODULEPATH": str(tmp_path / "modules")}
    on_node = find_on_node(*named_presets(["mpi"], os.environ), {**os.environ, **lmod})
    assert [it.path for it in on_node.libraries] == [str(found), str(plugin)]
    assert [(bind.source, bind.destination) for bind in on_node.binds] == [(f"{tmp_path}/sw", "/sw")]


# Which libraries come along.


def test_the_images_copy_of_a_dependency_stays_unless_it_is_older_or_talks_to_the_fabric(root, tmp_path):
    releases = {
        "libold": ("1.5", "1.2"),
        "libnew": ("1.5", "1.9"),
        "libfabric": ("1.5", "1.9"),
        "libonly": ("1.0", None),
    }
    links = [library(tmp_path / f"node/{name}.so.{on_node}", name, "node") for name, (on_node, _) in releases.items()]
    for name, (_, in_image) in releases.items():
        if in_image:
            library(root / f"usr/lib/{name}.so.{in_image}", name, "image")
    library(root / "opt/conda/lib/libold.so.1.8", "libold", "conda")
    swap = swap_into(root, library(tmp_path / "node/libmpi.so.12", "send", "node", links=links))
    brought = {f"/.sifman/libs/{name}" for name in ("libmpi.so.12", "libold.so.1", "libfabric.so.1", "libonly.so.1")}
    assert set(swap.mounts) == brought | {"/usr/lib/libold.so.1.2", "/usr/lib/libfabric.so.1.9"}
    assert (swap.mismatch, swap.doubts) == (None, [])


def test_a_dependency_comes_along_if_the_images_lacks_a_symbol_version(root, tmp_path):
    newer = library(tmp_path / "node/libstdc++.so.6", "throws", "node", version="GLIBCXX_3.4.32")
    library(root / "lib/libstdc++.so.6", "throws", "image", version="GLIBCXX_3.4.28")
    swap = swap_into(root, library(tmp_path / "node/libmpi.so.12", "send", calls="throws", links=[newer]))
    assert swap.mounts["/.sifman/libs/libstdc++.so.6"] == str(newer)


def test_plugins_come_with_what_they_need_unless_the_image_cannot_load_that(root, tmp_path):
    verbs = library(tmp_path / "node/libibverbs.so.1", "verbs", "node")
    too_new = library_for_newer_glibc(tmp_path / "node/libgomp.so.1", "threads", "node")
    library(tmp_path / "node/ucx/libuct_ib.so.0", "ib", "node", links=[verbs, too_new])
    library(root / "opt/ucx/lib/libucs.so.0", "ucs", "image")
    library(root / "opt/ucx/lib/ucx/libuct_cma.so.0", "cma", "image")
    swap = swap_into(root, library(tmp_path / "node/libucs.so.0", "ucs", "node"))
    plugins = f"{tmp_path}/node/ucx"
    assert [path for path, source in swap.mounts.items() if source == plugins] == [
        "/.sifman/libs/ucx",
        plugins,
        "/opt/ucx/lib/ucx",
    ]
    assert ["/.sifman/libs/libibverbs.so.1" in swap.mounts, "/.sifman/libs/libgomp.so.1" in swap.mounts] == [
        True,
        False,
    ]
    assert swap.mismatch is None


def test_crays_library_and_its_fortran_binding_stand_in_for_debians(root, tmp_path):
    cray = library(tmp_path / "node/libmpi_gnu_123.so.12", "send", "node")
    binding = library(tmp_path / "node/libmpifort_gnu_123.so.12", "send_", "node", links=[cray])
    library(root / "usr/lib/libmpich.so.12.2", "send", "image")
    library(root / "usr/lib/libmpichfort.so.12.2", "send_", "image")
    swap = swap_into(root, cray)
    assert swap.mounts["/.sifman/libs/libmpich.so.12"] == swap.mounts["/usr/lib/libmpich.so.12.2"] == str(cray)
    assert swap.mounts["/usr/lib/libmpichfort.so.12.2"] == str(binding)
    assert (swap.mismatch, swap.doubts) == (None, [])


def test_an_old_open_mpi_is_not_taken_for_mpich_whose_soname_it_has(root, tmp_path):
    opal = library(root / "usr/lib/libopen-pal.so.13", "opal", "image")
    old = library(root / "usr/lib/libmpi.so.12.0.7", "send", "image", links=[opal])
    assert mpi.family_of(library_at(str(old))).name == "Open MPI"
    swap = swap_into(root, library(tmp_path / "node/libmpi.so.12.4.3", "send", "node"))
    assert [
        "MPICH (libmpi.so.12.4.3)" in swap.mismatch.problem,
        "Open MPI (libmpi.so.12.0.7)" in swap.mismatch.problem,
    ] == [True] * 2

    library(root / "opt/conda/lib/libmpi.so.12.1", "send", "conda")
    swap = swap_into(root, tmp_path / "node/libmpi.so.12")
    assert (swap.mismatch, str(old.relative_to(root)) in swap.doubts[0]) == (None, True)


def test_a_dependency_that_needs_a_newer_glibc_is_a_mismatch_and_so_is_none_at_all(root, tmp_path):
    fabric = library_for_newer_glibc(tmp_path / "node/libfabric.so.1", "fabric", "node")
    listed = library(tmp_path / "node/libmpi.so.12", "send", calls="fabric", links=[fabric])
    problem = swap_into(root, listed).mismatch.problem
    assert "libfabric.so.1 needs GLIBC_2.99" in problem
    assert f"has GLIBC_{os.confstr('CS_GNU_LIBC_VERSION').split()[1]}" in problem
    (root / "lib/libc.so.6").unlink()
    assert "glibc" in swap_into(root, listed).mismatch.problem


def test_a_dependency_that_is_nowhere_is_a_doubt(root, tmp_path):
    gone = library(tmp_path / "node/libcudart.so.12", "cuda", "node")
    listed = library(tmp_path / "node/libmpi.so.12", "send", "node", links=[gone])
    (root / "opt").mkdir()
    gone.rename(root / "opt" / gone.name)
    assert swap_into(root, listed).doubts == []
    (root / "opt" / gone.name).unlink()
    assert "libcudart.so.12" in swap_into(root, listed).doubts[0]


# Starts.


@pytest.fixture
def linked_image(root, as_image, preset, tmp_path):
    """`send` has an RPATH, and says whose libfabric it got. The preset mpi has the node's."""

    def make(*layers, more=""):
        for place, folder in {"node": tmp_path / "node", "image": root / "opt/mpi"}.items():
            fabric = library(folder / "libfabric.so.1.2", "fabric", place)
            built = library(folder / "libmpi.so.12.1", "send", calls="fabric", links=[fabric])
        program(root / "bin/send", "send", built, rpath="/opt/mpi")
        preset(f'libraries = ["{tmp_path}/node/libmpi.so.12"]\n{more}')
        return as_image(*layers, Env=["LD_LIBRARY_PATH=/opt/mpi:/lib"])

    return make


def test_a_preset_brings_libraries_binds_variables_and_arguments(sifman, linked_image, tmp_path):
    more = (
        'binds = ["../../..:/own:ro"]\nenv = { A = "$a", B = "b", LD_LIBRARY_PATH = "/more" }\nruntime_args = ["--pid"]'
    )
    image = linked_image(more=more)
    script = 'send; echo "$A $B $LD_LIBRARY_PATH"; ls -d /own/.config; [ $$ -lt 100 ] && echo own pids'
    lines = sifman("run", "--with", "mpi", "--env", "B=mine", image, "sh", "-c", script).stdout.splitlines()
    assert lines == [
        "node",
        "$a mine /.sifman/libs:/more:/opt/mpi:/lib:/.singularity.d/libs",
        "/own/.config",
        "own pids",
    ]


@pytest.mark.huge
def test_a_default_applies_at_once_and_can_be_switched_off(sifman, linked_image, preset, tmp_path):
    image = linked_image()
    assert [sifman("run", image, "send").stdout for _ in range(3)] == ["image\n"] * 3  # the last is a recorded start
    preset(f'libraries = ["{tmp_path}/node/libmpi.so.12"]\ndefault = true')
    assert sifman("run", image, "send").stdout == "node\n"
    assert sifman("run", "--with=none", image, "send").stdout == "image\n"


@pytest.mark.huge
def test_a_mismatch_refuses_a_named_preset_and_leaves_out_a_default(sifman, linked_image, preset, tmp_path):
    image = linked_image()
    too_new = library_for_newer_glibc(tmp_path / "new/libmpi.so.12", "send", "node")
    preset(f'libraries = ["{too_new}"]\nenv = {{ A = "a" }}\ndefault = true')
    assert "GLIBC_2.99" in sifman("run", "--with=mpi", image, "send", status=125, code="incompatible").stderr
    assert "GLIBC_2.99" in sifman("run", "--no-check", "--with=mpi", image, "true").stderr
    alone = sifman("run", image, "sh", "-c", "send; echo =$A=")
    assert (alone.stdout, alone.stderr) == ("image\n==\n", "")
    assert "left out" in sifman("run", image, "send", env={"PMI_RANK": "0"}).stderr


@pytest.mark.huge
def test_an_image_without_a_shell_gets_the_libraries_too(sifman, linked_image):
    assert sifman("run", "--with=mpi", linked_image(layer(*software.ACCOUNTS)), "/bin/send").stdout == "node\n"


@pytest.mark.huge
def test_a_module_and_python_apply_a_preset_and_check_judges_it(sifman, linked_image, tmp_path, monkeypatch):
    image = linked_image()
    assert api.check_image(image, presets=["mpi"]).verdict == "unknown"
    sifman("module", "add", image, "--name=send/1", "--command=send", "--with=mpi", "--dir=modules", cwd=tmp_path)
    sifman("module", "refresh")
    assert sifman.call(tmp_path / "modules/.sifman/send@1/bin/send").stdout == "node\n"
    assert any("libmpi.so.12 from the preset mpi" in text for text in api.check_image(image, presets=["mpi"]).reasons)
    monkeypatch.setenv("PATH", sifman.env["PATH"])
    assert api.run(image, ["send"], presets=["mpi"], capture_output=True).stdout == b"node\n"
    sifman("kernel", "add", "--with=mpj", image, status=1, code="no-such-preset")


@pytest.mark.huge
def test_a_module_finds_the_sites_preset_for_a_user_without_settings(sifman, image, preset, tmp_path):
    preset('env = { A = "from the site" }', folder=tmp_path / "site")
    author = {"SIFMAN_SITE_CONFIG": sifman.write(tmp_path / "site/config.toml", "")}
    sifman("module", "add", image, "--name=show/1", "--command=env", "--with=mpi", "--dir=modules", env=author)
    wrapper = sifman.home / "modules/.sifman/show@1/bin/env"
    for _ in range(2):  # the launcher repeats the first start
        assert "A=from the site" in sifman.call(wrapper, env={"SIFMAN_SITE_CONFIG": None}).stdout.splitlines()


@pytest.mark.huge
def test_a_service_and_what_enters_it_have_the_preset(sifman, linked_image):
    image = linked_image(more='env = { A = "a" }')
    script = "send; echo $A"
    sifman("service", "start", "sender", "--with", "mpi", image, "sh", "-c", f"{script}; exec sleep 100")
    try:
        assert sifman("service", "exec", "sender", "sh", "-c", script).stdout == "node\na\n"
        assert sifman("service", "logs", "sender").stdout.endswith("node\na\n")
    finally:
        sifman("service", "stop", "sender")


def test_a_job_with_a_preset_is_checked_before_it_waits(sifman, linked_image, preset, tmp_path):
    image, submit = linked_image(), ("submit", "--dry-run", "--with=mpi", "--scheduler")
    sifman(*submit, "htcondor", image, "send", status=1, code="conflicting-options")
    assert "--with=mpi" in api.submit(image, ["send"], presets=["mpi"], scheduler="slurm", dry_run=True).script
    preset(f'libraries = ["{library_for_newer_glibc(tmp_path / "new/libmpi.so.12", "send", "node")}"]')
    assert "GLIBC_2.99" in sifman(*submit, "slurm", image, "send", status=1, code="incompatible").stderr
    preset('binds = ["/usr/bin/srun"]')
    assert "srun" in sifman(*submit, "slurm", image, "srun").stdout


@pytest.mark.huge
def test_a_build_gets_no_default_preset_and_records_no_name_of_its_base(sifman, image, preset, tmp_path):
    preset('env = { FROM_PRESET = "1" }\ndefault = true')
    (tmp_path / "x.def").write_text(f"Bootstrap: docker\nFrom: {image}\n%post\nenv > /seen\n")
    sifman("build", "-t", "x", "x.def", cwd=tmp_path)
    seen = sifman("run", "--with=none", "x", "sh", "-c", "cat /seen /.singularity.d/env/*").stdout
    assert ["FROM_PRESET" in seen, "SIFMAN_DIGEST" in seen] == [False, False]


def test_a_container_knows_its_image(sifman, image):
    named = sifman("run", image, "sh", "-c", "echo $SIFMAN_IMAGE $SIFMAN_DIGEST", env={"SIFMAN_IMAGE": "other"})
    assert (named.stdout.split(), named.stderr.count("WARNING")) == ([image, api.info(image).digest], 0)


@pytest.mark.huge
def test_the_folders_of_pmix_are_mounted(user, image, outside):
    user.write(outside / "pmix.1.0/dstore/segment", "shared")
    env = {"PMIX_RANK": "0", "PMIX_DSTORE_21_BASE_PATH": f"{outside}/pmix.1.0//dstore"}
    assert user("run", image, "sh", "-c", "cat $PMIX_DSTORE_21_BASE_PATH/segment", env=env).stdout == "shared"


# The driver's libraries.


def add_to_driver(folder, *libraries):
    with open(folder / "ldconfig", "a") as script:
        script.writelines(f"echo '\t{path.name} (libc6) => {path}'\n" for path in libraries)


@pytest.mark.huge
def test_a_graphics_library_that_the_image_cannot_load_gives_way_to_its_own(
    sifman, runtime, node, root, as_image, tmp_path
):
    sifman.env["SIFMAN_RUNTIME"] = shutil.which("singularity", path=runtime.bin)
    program(root / "bin/draw", "draw", library(root / "usr/lib/libGL.so.1", "draw", "image"))
    image = as_image()
    add_to_driver(node(), library(tmp_path / "gl/libGL.so.1", "draw", "node"))
    assert sifman("run", image, "draw").stdout == "node\n"

    add_to_driver(node(), tmp_path / "gl/libGL.so.1", library_for_newer_glibc(tmp_path / "gl/libGLX.so.0", "x", "node"))
    assert sifman("run", image, "draw").stdout == "image\n"
    assert "without the node's libGL.so.1, libGLX.so.0" in " ".join(
        json.loads(sifman("check", "--json", image).stdout)["reasons"]
    )


@pytest.mark.huge
def test_a_libcuda_that_the_image_cannot_load_is_refused(sifman, node, as_image, tmp_path):
    image = as_image()
    library_for_newer_glibc(node().parent / "lib/libcuda.so.1", "cuInit", "node")
    assert "GLIBC_2.99" in sifman("run", image, "true", status=125, code="incompatible").stderr
    assert json.loads(sifman("check", "--json", image, status=1).stdout)["verdict"] == "fail"
    sifman("run", "--no-gpu", image, "true")
