"""An ordinary account without a range of ids gets the files and the configuration that buildah gives root."""

import bz2
import gzip
import hashlib
import lzma
import os
import tarfile
from pathlib import Path

import pytest
import zstandard

from sifman.sif.listing import EntryType
from sifman.sif.reader import open_image
from sifman.sif.squashfs import readable_mode
from tests.lab.buildah import Buildah
from tests.lab.images import file, folder, member, symlink, tar
from tests.lab.trees import METADATA_NAMES, snapshot, unsquash

ARCHIVE = tar(
    folder("./"),
    folder("pkg"),
    file("pkg/tool", "#!/bin/sh\n", 0o755),
    member("pkg/same", tarfile.LNKTYPE, 0o755, linkname="pkg/tool"),
    symlink("pkg/link", "tool"),
    file("pkg/large", bytes(range(256)) * 1500),
)
CONTEXT = {
    "one": "1\n",
    "two.txt": "2\n",
    "start.sh": "#!/bin/sh\n",
    "src/main.py": "main\n",
    "src/notes.md": "notes\n",
    "src/deep/util.py": "util\n",
    "src/deep/debug.log": "ignored\n",
    "docs/a b.md": "a b\n",
    ".dockerignore": "**/*.log\nDockerfile\n",
    "plain.tar": ARCHIVE,
    "named.wrongly": gzip.compress(ARCHIVE),
    "a.tar.bz2": bz2.compress(ARCHIVE),
    "a.tar.xz": lzma.compress(ARCHIVE),
    "a.tar.zst": zstandard.compress(ARCHIVE),
    "text.tar.gz": gzip.compress(b"no archive"),
}
DOCKERFILES = {
    "changes of every kind": """\
FROM BASE
RUN mkdir -p /a/b /gone/deep /turns /empty && echo 1 > /a/b/f && echo x > /gone/deep/x && echo y > /turns/y \\
 && echo z > /becomes-folder && ln /a/b/f /a/hard && ln -s b/f /a/soft && mkfifo /a/pipe && echo same > /a/size
RUN rm -r /gone /turns /becomes-folder /bin/vi && echo file > /turns && mkdir /becomes-folder && echo 2 >> /a/hard \\
 && mv /a/b /a/moved && chmod 700 /a/moved && cp -p /a/size /tmp/old && echo SAME > /a/size && touch -r /tmp/old /a/size
RUN mkdir /gone && ln /a/hard /third && dd if=/dev/zero of=/holes bs=1k count=1 seek=600 && chmod 555 /a && rm /tmp/old
RUN ["touch", "/a/in a read-only folder", "/gone/.hidden"]
""",
    "users": """\
FROM BASE
RUN echo ada:x:1234:100::/home/ada:/bin/sh >> /etc/passwd && printf 'users:x:100:\\nlab:x:77:\\n' >> /etc/group \\
 && mkdir -p /home/ada /out && chown -R ada:users /home/ada && chmod 777 /out
USER ada
WORKDIR /home/ada
RUN echo $(id -u) $(id -g) $(whoami) $HOME $(pwd) > seen && chgrp users seen && test -O seen
USER 4321:lab
RUN echo $(id -u) $(id -gn) > /out/number
USER 1234
ENV HOME=/elsewhere
RUN echo $(whoami) $HOME > /out/home
USER root
RUN id -u > /out/root
USER ada:users
""",
    "here-documents": """\
FROM BASE
ARG WORD=argument
RUN <<END
set -e
# a comment, and an empty line

echo "$WORD" > /plain
END
RUN cat <<ONE > /one && cat <<'TWO' > /two
first $WORD
ONE
second $WORD
TWO
RUN cat <<-END > /tabs
\tindented
\tEND
RUN echo "<<NOT" > /quoted
COPY <<END /copied
no variable, "quotes" stay
END
COPY --chmod=755 <<"first" <<second /folder/
$WORD
first
FROM is text here
second
""",
    "mounts": """\
FROM BASE AS maker
RUN mkdir /made && echo made > /made/tool
FROM BASE
RUN --mount=type=cache,target=/var/cache/x,sharing=locked echo kept > /var/cache/x/f
RUN --mount=type=cache,target=/var/cache/x cp /var/cache/x/f /from-cache
RUN --mount=type=bind,source=src,target=/src cp /src/main.py /from-context && ! touch /src/new
RUN --mount=source=one,dst=/one-file cp /one-file /from-file
RUN --mount=type=bind,from=maker,source=/made,target=/m,rw echo more >> /m/tool && cp /m/tool /from-stage
RUN --mount=type=tmpfs,target=/scratch touch /scratch/thrown-away && ls /scratch > /from-tmpfs
RUN --mount=type=secret,id=token --mount=type=secret,id=token,target=/t --mount=type=secret,id=absent \\
    wc -c /run/secrets/token /t > /from-secret && test ! -e /run/secrets/absent
COPY --from=maker /made/tool /unchanged
""",
    "archives and addresses": """\
FROM BASE
ADD plain.tar /plain
ADD named.wrongly /gzip/
ADD a.tar.bz2 one /several/
ADD a.tar.xz /xz
ADD a.tar.zst /zstd
ADD text.tar.gz /not-unpacked/
COPY plain.tar /copied.tar
ADD WEB/page.html /web/
ADD --chmod=755 --checksum=sha256:CHECKSUM WEB/download.tar?version=1 /web/renamed
ADD WEB/tool.git#v1:lib /git
""",
    "copies": """\
FROM BASE
RUN mkdir /real /existing && ln -s real /link
WORKDIR /work/dir
COPY . all
COPY one two.txt ./
COPY one /existing
COPY one /renamed
COPY src /link/
COPY *.sh no-such-* ../up/
COPY ["docs/a b.md", "/with space/"]
COPY --chmod=700 start.sh /modes/
COPY --link --chown=0:0 src/deep /linked
COPY --parents src/deep/util.py src/*.md /parents/
COPY --parents src/./deep/* /pivot/
COPY --exclude=**/*.md --exclude=**/deep src /excluded
COPY to-one /followed
""",
    "stages": """\
ARG FIRST=maker
FROM BASE AS maker
ENV FROM_MAKER=yes
RUN mkdir -p /out/sub && echo 1 > /out/a && ln /out/a /out/sub/hard && ln -s ../a /out/sub/soft && ln -s /out /link
FROM $FIRST AS second
RUN echo $FROM_MAKER > /out/b && rm /out/sub/soft
FROM unreachable.invalid/unused AS unused
RUN false
FROM BASE AS wanted
RUN test ! -e /out && echo clean > /clean
COPY --from=0 /out /first
COPY --from=second /link/[bs]* /wildcard/
COPY --from=BASE /etc/os-release /from-image
RUN cat /first/sub/soft /wildcard/b > /read
FROM wanted AS test
RUN false
""",
    "triggers": """\
FROM BASE AS parent
ONBUILD COPY one /triggered/
ONBUILD RUN cat /triggered/one > /triggered/run
ONBUILD ENV TRIGGERED=yes
FROM parent
RUN echo $TRIGGERED > /after
ONBUILD RUN echo for the next
""",
    "variables": """\
# escape=`
ARG GLOBAL=global
FROM BASE
ARG GLOBAL
ARG GIVEN=default
ARG FILE=archive.tar.gz
ENV OLD=old EMPTY=""
ENV A=${NONE:-${OLD}} B=${OLD:+yes}${NONE:+no} C=${EMPTY:-filled} `
    D="$GLOBAL $GIVEN" E='$OLD'
ENV G=${FILE%.*} H=${FILE%%.*} I=${FILE#*.} J=${FILE##*.}
RUN echo "$A $D `
    $GIVEN" > /seen
""",
    "everyday": """\
FROM BASE
LABEL version="1 2" other=x
EXPOSE 80 53/udp
VOLUME ["/data"]
STOPSIGNAL SIGINT
HEALTHCHECK --interval=1m30s --timeout=500ms --retries=4 CMD test -e /ready
SHELL ["/bin/sh", "-ec"]
WORKDIR /app
COPY src .
RUN --mount=type=cache,target=/cache <<END
echo app:x:1000:1000::/app:/bin/sh >> /etc/passwd && chown -R 1000 /app
rm notes.md
END
USER app
RUN whoami > user
ADD plain.tar vendor/
CMD ["main.py"]
ENTRYPOINT ["python", "-u"]
""",
}
OPTIONS = {
    "mounts": ["--secret", "id=token,src=two.txt"],
    "stages": ["--target", "wanted"],
    "variables": ["--build-arg", "GIVEN=given"],
}
CONFIG_FIELDS = "User ExposedPorts Env Cmd Healthcheck Volumes WorkingDir Entrypoint OnBuild Labels StopSignal Shell"
KINDS = {"d": EntryType.FOLDER, "l": EntryType.SYMLINK}


def comparable_files(root):
    """Return the files as a SIF would have them, without their times, and without what a runtime mounts over."""
    files = {
        name: (it.kind, readable_mode(KINDS.get(it.kind, EntryType.FILE), it.mode), it.content, it.names)
        for name, it in snapshot(root, skip=METADATA_NAMES | {"dev", "proc", "sys", "run"}).items()
    }
    for name in ("etc/hosts", "etc/resolv.conf", "etc/hostname", "home", "root", "tmp", "var", "var/tmp"):
        files.pop(name, None)
    return files


def comparable_config(fields):
    config = {name: fields[name] for name in CONFIG_FIELDS.split() if fields.get(name)}
    labels = {name: value for name, value in config.get("Labels", {}).items() if name != "io.buildah.version"}
    return {**config, "Labels": labels, "Env": sorted(config["Env"])}


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    return Buildah(tmp_path_factory.mktemp("buildah"))


@pytest.mark.parametrize("case", DOCKERFILES)
def test_the_image_equals_buildahs(app, publish, buildah, web, commit, tmp_path, case):
    served, address = web
    (served / "page.html").write_text("<html></html>")
    (served / "download.tar").write_bytes(ARCHIVE)
    commit({"lib/tool.py": "first\n", "README": "outside lib\n"}, tag="v1")
    commit({"lib/tool.py": "second\n"})
    for name, content in CONTEXT.items():
        app.write(name, content, 0o755 if name.endswith(".sh") else 0o644)
    os.symlink("one", app.folder / "to-one")
    base = publish(folder("tmp", 0o1777), Env=["PATH=/bin"], Cmd=["sh"])
    values = {"BASE": base, "WEB": address, "CHECKSUM": hashlib.sha256(ARCHIVE).hexdigest()}
    text, options = DOCKERFILES[case], OPTIONS.get(case, [])
    for name, value in values.items():
        text = text.replace(name, value)
    app.write("Dockerfile", text)

    expected = buildah.build(app.folder, f"--output={tmp_path}/expected", *options)
    copy = app.person.home / "copy.sif"
    app.person("build", ".", "--name", "app", "-o", copy, *options, cwd=app.folder, umask=0o077)
    ours, theirs = comparable_files(unsquash(copy)), comparable_files(tmp_path / "expected")
    assert len(ours) > len(CONTEXT)
    differences = {name: (ours.get(name), theirs.get(name)) for name, _ in ours.items() ^ theirs.items()}
    assert not differences, str(differences)
    assert comparable_config(open_image(Path(copy)).config.fields) == comparable_config(buildah.config_of(expected))
