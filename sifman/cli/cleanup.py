"""`sifman rm`, `gc`, `hold` and `verify`."""

from __future__ import annotations

import click

from sifman.base.oci import short_digest
from sifman.base.text import format_count, format_size
from sifman.cli import options, output
from sifman.cli.session import open_session, pull_options
from sifman.images.gc import collect_garbage
from sifman.images.holds import hold_by_hand, release_by_hand
from sifman.images.remove import remove_each
from sifman.images.verify import verify_images


@click.command()
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@click.option("--platform", metavar="PLATFORM", help="Remove the name for this platform only.")
@click.option("-f", "--force", is_flag=True, help="Remove an image although it is held, or a job may be reading it.")
def rm(images: tuple[str, ...], platform: str | None, force: bool) -> None:
    """Remove names, and the images that have no other name.

    An ID from `sifman ls` removes the image with all its names.

    \b
      sifman rm ubuntu:24.04
    """
    for image, removal in remove_each(images, open_session(platform), all_platforms=platform is None, force=force):
        outcome = f"freed {format_size(removal.freed)}" if removal.digests else "no image went with it"
        output.say(f"removed {', '.join(removal.names) or image}; {outcome}")


@click.command()
@click.option("--unused-for", type=options.PERIOD, help="Such as 30d; by default the store's grace period.")
@click.option("--max-size", type=options.SIZE, help="Stop once the store is this small, such as 500GB.")
@click.option("-n", "--dry-run", is_flag=True, help="Only show what would go.")
@click.option("-f", "--force", is_flag=True, help="Let PERIOD alone decide, although a job may be reading an image.")
@options.as_json
def gc(unused_for: int | None, max_size: int | None, dry_run: bool, force: bool, as_json: bool) -> None:
    """Remove the least recently used images that nothing holds.

    \b
      sifman gc --dry-run
      sifman gc --unused-for 30d --max-size 500GB
    """
    done = collect_garbage(open_session(), unused_for=unused_for, max_size=max_size, dry_run=dry_run, force=force)
    size = sum(item.size for item in done.kept)
    too_large = max_size is not None and size > max_size
    if as_json:
        output.show_json(done)
    else:
        explain = dry_run or too_large or not done.removed
        output.show_table(
            (
                "kept" if item.reason else "would remove" if dry_run else "removed",
                *(", ".join(item.names) or "(no name)", short_digest(item.digest), format_size(item.size)),
                item.reason or "",
            )
            for item in (*done.removed, *(done.kept if explain else ()))
        )
    leftovers = f" ({format_size(done.leftovers)} left by stopped writers)" if done.leftovers else ""
    rest = (
        f"left: {format_count(len(done.kept), 'image')}, {format_size(size)}" + ", which is over --max-size" * too_large
    )
    output.say(f"{'would free' if dry_run else 'freed'} {format_size(done.freed)}{leftovers}; {rest}")


@click.command()
@click.argument("image")
@click.option("--reason", default="sifman hold", metavar="TEXT", help="What sifman ls shows.")
@click.option("--release", is_flag=True, help="Lift your holds on IMAGE, those of links and projects too.")
@click.option("-f", "--force", is_flag=True, help="With --release, lift other people's as well.")
@options.platform
def hold(image: str, reason: str, release: bool, force: bool, platform: str | None) -> None:
    """Keep an image from gc and rm, or let it go.

    \b
      sifman hold --reason "paper under review" pytorch:24.10-py3
    """
    if release:
        lifted = release_by_hand(image, open_session(platform), everybody=force)
        output.say(f"lifted {', '.join(lifted)}" if lifted else f"{image} has no hold that you can lift")
    else:
        hold_by_hand(image, reason, open_session(platform), pull_options())
        output.say(f"{image} is held")


@click.command()
@click.argument("images", metavar="[IMAGE]...", nargs=-1)
@click.option("--repair", is_flag=True, help="Fetch damaged images again.")
@options.platform
@options.as_json
def verify(images: tuple[str, ...], repair: bool, platform: str | None, as_json: bool) -> int:
    """Check every byte of stored images. The status is 1 if damage remains.

    \b
      sifman verify --repair
    """

    reports = []
    for item in verify_images(images, open_session(platform), pull_options(), repair=repair):
        reports.append(item)
        if not as_json:
            output.show_table(
                [(item.status.ljust(8), short_digest(item.digest or ":-"), item.name, item.problem or "")]
            )
    if as_json:
        output.show_json(reports)
    damaged = sum(item.status == "damaged" for item in reports)
    if damaged:
        output.fail(f"{damaged} of {len(reports)} damaged", None if repair else "sifman verify --repair")
    return int(bool(damaged))
