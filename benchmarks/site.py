"""`sifman site apply` of 500 modules: the first run, and one that has nothing to change."""

import statistics

from benchmarks.measure import empty_home, installed_sifman, measure
from tests.lab.images import marked
from tests.lab.registry import distribution

MODULES = 500
RUNS = 5


def site_file(registry, versions):
    """Return a file whose entries have that many versions each. Every version is a tiny image of its own."""
    lines = [f'store = "store-{versions}"', f'module_dir = "modules-{versions}"']
    for entry in range(MODULES // versions):
        repository = f"bench/of-{versions}/tool{entry}"
        for version in range(versions + 1):
            registry.push(f"{repository}:1.{version}", marked(f"{entry} {version}"))
        lines += [f"[modules.tool{entry}]", f'image = "{registry.host}/{repository}:1.*"', f"keep = {versions}"]
    return "\n".join(lines)


def main():
    with installed_sifman() as sifman, empty_home() as home, distribution(home) as registry:
        for versions in (1, 5):
            (home / "site.toml").write_text(site_file(registry, versions))
            apply = [sifman, "site", "apply", "site.toml"]
            first = measure(apply, home)
            assert len(list(home.glob(f"modules-{versions}/tool*/1.*"))) == MODULES
            repeats = [measure(apply, home) for _ in range(RUNS)]
            print(
                f"{MODULES // versions} entries with keep = {versions}: {first.seconds:.0f} s at first, "
                f"then {statistics.median(cost.seconds for cost in repeats):.1f} s "
                f"and {max(cost.megabytes for cost in repeats):.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
