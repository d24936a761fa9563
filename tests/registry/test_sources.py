"""SIFs in a registry, and images in archives."""

import gzip
import json
import lzma
import os
import subprocess

import pytest
import zstandard

import sifman as api
from sifman import NotFoundError
from sifman.base.oci import short_digest
from tests.lab import software
from tests.lab.errors import fails
from tests.lab.images import Artifact, Image, Index, Layer, descriptor, digest, file, layer, marked, symlink, tar
from tests.lab.tools import need
from tests.lab.trees import make_sif, mark_in


def test_what_apptainer_pushes_pulls_and_runs(sifman, apptainer, registry, tmp_path):
    sif = make_sif(Image([software.busybox()], {"Cmd": ["echo", "pushed"]}), tmp_path / "x.sif")
    name = f"oras://{registry.host}/test/pushed:1"
    apptainer("push", "--no-https", sif, name)
    assert sifman("run", name).stdout == "pushed\n"
    sifman.call("cmp", sif, sifman("path", name).stdout.strip())


def test_the_old_misspelt_layer_type_is_a_sif_too(registry, tmp_path):
    sif = make_sif(marked("old"), tmp_path / "x.sif").read_bytes()
    name = registry.push("test/oras:old", Artifact(sif, "appliciation/vnd.sylabs.sif.layer.tar"))
    assert api.pull(f"oras://{name}").path.read_bytes() == sif


@pytest.mark.parametrize(
    ("make", "code", "fact"),
    [
        (lambda path: Artifact(b"text" * 999), "not-an-image", "test/oras"),
        (
            lambda path: Artifact(make_sif(marked("x", architecture="s390x"), path).read_bytes()),
            "wrong-platform",
            "linux/s390x",
        ),
        (lambda path: Artifact(b"x", "application/vnd.sylabs.image.layer.v1.squashfs"), "unsupported-image", "OCI-SIF"),
    ],
)
def test_an_artifact_that_cannot_run_is_not_stored(registry, tmp_path, make, code, fact):
    with fails(code, fact):
        api.pull("oras://" + registry.push("test/oras:bad", make(tmp_path / "x.sif")))
    assert api.ls() == []


def saved(*images):
    """As `docker save` writes it: plain layers, and a link for one that occurs again."""
    members, listing, first = [], [], {}
    for number, image in enumerate(images):
        paths = [f"{number}-{place}/layer.tar" for place in range(len(image.layers))]
        for path, part in zip(paths, image.layers):
            known = first.setdefault(part.diff_id, path)
            members.append(file(path, gzip.decompress(part.blob)) if known == path else symlink(path, f"../{known}"))
        members.append(file(config := digest(image.config_blob)[7:] + ".json", image.config_blob))
        listing.append({"Config": config, "RepoTags": [f"team/image:{number}"], "Layers": paths})
    return tar(*members, file("manifest.json", json.dumps(listing)))


def laid_out(**images):
    entries, blobs = [], {}
    for tag, image in images.items():
        entries.append(
            descriptor(image.manifest, image.media_type, annotations={"org.opencontainers.image.ref.name": tag})
        )
        for member in (image, *getattr(image, "members", ())):
            blobs |= {member.digest: member.manifest, **getattr(member, "blobs", {})}
    members = (file("./blobs/" + name.replace(":", "/"), data) for name, data in blobs.items())
    return tar(*members, file("./index.json", json.dumps({"schemaVersion": 2, "manifests": entries})))


@pytest.mark.parametrize("kind", ["docker-archive", "oci-archive"])
def test_what_skopeo_writes_runs(sifman, publish, tmp_path, kind):
    name = publish(file("which", kind), Cmd=["cat", "/which"])
    copy = [need("skopeo"), "--insecure-policy", "copy", "--src-tls-verify=false", f"docker://{name}"]
    subprocess.run([*copy, f"{kind}:{sifman.home}/x.tar"], check=True, capture_output=True)
    assert sifman("run", f"{kind}:x.tar", env={"SIFMAN_OFFLINE": "1"}).stdout == kind


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress, zstandard.compress])
@pytest.mark.parametrize("form", ["docker-archive:{}", "docker-archive://{}", "oci-archive:{}"])
def test_an_archive_may_be_compressed_and_of_the_other_kind(tmp_path, store, pack, form):
    twice = layer(file("which", "twice"))
    (path := tmp_path / "a: b.tar").write_bytes(pack(saved(Image([twice, layer(file("which", "no")), twice]))))
    assert mark_in(api.pull(form.format(path)).path) == "twice"
    assert os.listdir(store / "tmp") == []


def test_one_of_several_images_is_chosen_by_name_or_platform(tmp_path):
    (tmp_path / "d.tar").write_bytes(saved(marked("zero"), marked("one")))
    (tmp_path / "o.tar").write_bytes(laid_out(a=marked("a"), b=Index([marked("x", architecture="s390x"), marked("b")])))
    for name, expected in {"d.tar:docker.io/team/image:1": "one", "d.tar:0": "zero", "o.tar:b": "b"}.items():
        assert mark_in(api.pull(f"docker-archive:{name}").path) == expected
    with fails("not-in-archive", "2 images", "team/image:0, team/image:1", kind=NotFoundError):
        api.pull("docker-archive:d.tar")
    with fails("not-in-archive", "image c", "a, b", kind=NotFoundError):
        api.pull("oci-archive:o.tar:c")


def test_the_name_follows_the_file_and_outlasts_it(tmp_path):
    for text in ("first", "the second" * 999):
        (tmp_path / "x.tar").write_bytes(saved(marked(text)))
        assert mark_in(api.pull("docker-archive:x.tar").path) == text
    (tmp_path / "x.tar").unlink()
    assert mark_in(api.pull("docker-archive:x.tar").path) == text


PLAIN = Image([Layer.of(tar(file("a", "content")), bytes)])
BAD = {
    "text": (b"text" * 999, "damaged-archive", ["x.tar", "not a tar"]),
    "a short tar": (saved(marked("x" * 99999))[:50_000], "damaged-archive", ["x.tar", "cut short"]),
    "a short gzip": (gzip.compress(saved(marked("x")))[:-30], "damaged-archive", ["x.tar", "damaged or cut short"]),
    "an export": (tar(file("etc/passwd")), "not-an-archive", ["manifest.json", "index.json"]),
    "a changed layer": (
        saved(marked("content")).replace(b"content", b"changed"),
        "damaged-archive",
        ["layer", "not match the digest"],
    ),
    "a changed configuration": (
        saved(marked("x")).replace(b"2023-11", b"2024-11"),
        "damaged-archive",
        ["configuration does not match"],
    ),
    "a changed blob": (
        laid_out(a=PLAIN).replace(b"content", b"changed"),
        "damaged-archive",
        [f"blob {short_digest(PLAIN.layers[0].digest)}", "digest"],
    ),
    "a path that leads out": (
        tar(file("manifest.json", '[{"Config": "../../etc/passwd"}]')),
        "damaged-archive",
        ["lacks ../../etc/passwd"],
    ),
    "a link that leads out": (
        tar(symlink("c", "/etc/passwd"), file("manifest.json", '[{"Config": "c"}]')),
        "damaged-archive",
        ["lacks /etc/passwd"],
    ),
    "a large header": (tar(file("a", pax_headers={"comment": "x" * 2_000_000})), "over-limit", ["tar header"]),
}


@pytest.mark.parametrize(("content", "code", "facts"), BAD.values(), ids=BAD)
def test_a_bad_archive_is_refused(tmp_path, content, code, facts):
    (tmp_path / "x.tar").write_bytes(content)
    with fails(code, *facts):
        api.pull("docker-archive:x.tar")
    assert api.ls() == []


def test_an_entry_whose_artifact_type_is_an_images_configuration_is_an_image(tmp_path):
    """go-containerregistry writes these. The signature beside it is no image."""
    image, signature = marked("crane"), marked("signature")
    entries = [
        descriptor(signature.manifest, signature.media_type, artifactType="application/vnd.dev.cosign.artifact.sig"),
        descriptor(image.manifest, image.media_type, artifactType=image.types["config"]),
    ]
    blobs = {**image.blobs, **signature.blobs, image.digest: image.manifest, signature.digest: signature.manifest}
    members = [file(f"blobs/{name.replace(':', '/')}", blob) for name, blob in blobs.items()]
    (tmp_path / "x.tar").write_bytes(tar(*members, file("index.json", json.dumps({"manifests": entries}))))
    assert mark_in(api.pull("oci-archive:x.tar").path) == "crane"
