"""A stand-in for the kernel's side of AMD GPUs: the topology and the devices, in a private mount namespace."""

MI250X, MI300X = 90010, 90402
TOPOLOGY = "class/kfd/kfd/topology/nodes"


def uuid(card):
    return f"GPU-{0xA0 + card:016x}"


def write_topology(folder, version=MI250X, cards=4):
    """Eight CPUs come first, so that the GPUs' folders do not sort as their numbers do."""
    for number in range(8 + cards):
        node, card = folder / TOPOLOGY / str(number), number - 8
        (node / "mem_banks/0").mkdir(parents=True)
        (node / "mem_banks/0/properties").write_text(f"heap_type 1\nsize_in_bytes {64 << 30}\n")
        fields = {"cpu_cores_count": 16, "simd_count": 0, "gfx_target_version": 0, "drm_render_minor": 0}
        if card >= 0:
            fields = {"cpu_cores_count": 0, "simd_count": 440, "simd_per_cu": 4, "gfx_target_version": version}
            fields |= {"location_id": (0xC1 + card) << 8, "drm_render_minor": 128 + card, "unique_id": 0xA0 + card}
        (node / "properties").write_text("".join(f"{key} {value}\n" for key, value in fields.items()))
    return folder / TOPOLOGY


def stand_in_amd(folder, version=MI250X, cards=4, kfd_mode="666"):
    """Returns the shell commands with which root gives a mount namespace these GPUs. Their devices are /dev/null."""
    write_topology(folder, version, cards)
    (dev := folder / "dev").mkdir()
    steps = [
        f"mount --bind {folder}/class /sys/class",
        f"mount -t tmpfs -o mode=755 none {dev}",
        f"cp -ax /dev/. {dev}",
    ]
    steps += [f"mount --rbind /dev/{name} {dev}/{name}" for name in ("pts", "shm")]
    steps += [f"mknod -m {kfd_mode} {dev}/kfd c 1 3", f"mkdir -p -m 755 {dev}/dri"]
    steps += [f"mknod -m 666 {dev}/dri/renderD{128 + card} c 1 3" for card in range(cards)]
    return " && ".join([*steps, f"mount --rbind {dev} /dev"])
