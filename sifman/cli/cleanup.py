"""`sifman rm`, `gc`, `hold` and `verify`."""

from __future__ import annotations

import click

from sifman.base.oci import short_digest
from sifman.base.text import format_count, format_size
from sifman.cli import options, output
from sifman.cli.mixups import if_packages_are_meant
from sifman.cli.pulling import pull_options
from sifman.cli.session import open_session
from sifman.cli.syncing import sync_first
from sifman.images.gc import GcDecision, collect_garbage
from sifman.images.manual_holds import hold_by_hand, release_by_hand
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
    with if_packages_are_meant(images, suggest="remove"):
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
    result = collect_garbage(open_session(), unused_for=unused_for, max_size=max_size, dry_run=dry_run, force=force)
    size_left = sum(decision.size for decision in result.kept)
    is_too_large = max_size is not None and size_left > max_size
    if as_json:
        output.show_json(result)
    else:
        rows = [_gc_row("would remove" if dry_run else "removed", decision) for decision in result.removed]
        if dry_run or is_too_large or not result.removed:
            rows += [_gc_row("kept", decision) for decision in result.kept]
        output.show_table(rows)

    summary = f"{'would free' if dry_run else 'freed'} {format_size(result.freed)}"
    parts = {"left by stopped writers": result.leftovers, "of cached build steps": result.build_cache}
    if shown_parts := [f"{format_size(size)} {what}" for what, size in parts.items() if size]:
        summary += f" ({', '.join(shown_parts)})"
    summary += f"; left: {format_count(len(result.kept), 'image')}, {format_size(size_left)}"
    if is_too_large:
        summary += ", which is over --max-size"
    output.say(summary)


def _gc_row(outcome: str, decision: GcDecision) -> tuple[str, ...]:
    names = ", ".join(decision.names) or (f"(built as {decision.built_as})" if decision.built_as else "(no name)")
    return outcome, names, short_digest(decision.digest), format_size(decision.size), decision.reason or ""


@click.command()
@click.argument("image")
@click.option("--reason", default="sifman hold", metavar="TEXT", help="What sifman ls shows.")
@click.option("--release", is_flag=True, help="Lift your holds on IMAGE, those of links and projects too.")
@click.option("-f", "--force", is_flag=True, help="With --release, lift those of jobs and of other people as well.")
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
        session = open_session(platform)
        sync_first(image, session)
        hold_by_hand(image, reason, session, pull_options())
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
    results = []
    for result in verify_images(images, open_session(platform), pull_options(), repair=repair):
        results.append(result)
        if not as_json:  # at once, because checking a large store takes minutes
            image_id = short_digest(result.digest) if result.digest else "-"
            output.show_table([(result.status.ljust(len("repaired")), image_id, result.name, result.problem or "")])
    if as_json:
        output.show_json(results)
    damaged = [result for result in results if result.status == "damaged"]
    if not damaged:
        return 0
    output.fail(f"{len(damaged)} of {len(results)} damaged", None if repair else "sifman verify --repair")
    return 1
