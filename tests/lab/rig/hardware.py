"""The files behind a node's stand-ins for memory, GPU and RDMA. The node sees their folder as /lab/hardware."""

import ipaddress
import os
import shutil
from pathlib import Path

GIB = 2**30
SPARK_TOTAL, SPARK_AVAILABLE = 127600748 * 1024, 118566368 * 1024
HEALTHY_CLOCK = 2496
RDMA_DEVICES = {
    "rocep1s0f0": ("enp1s0f0np0", "0000:01:00.0"),
    "rocep1s0f1": ("enp1s0f1np1", "0000:01:00.1"),
    "roceP2p1s0f0": ("enP2p1s0f0np0", "0002:01:00.0"),
    "roceP2p1s0f1": ("enP2p1s0f1np1", "0002:01:00.1"),
}
GID_SLOTS = 8


def replace(path, text):
    """A reader sees the old text or the new."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}")
        draft.write_text(text)
        draft.replace(path)


def write_meminfo(folder, available, total, cached, swap_total, swap_free):
    cached = min(cached, available)
    sizes = {"MemTotal": total, "MemFree": available - cached, "MemAvailable": available, "Cached": cached}
    sizes |= {"SwapTotal": swap_total, "SwapFree": swap_free, "Inactive": cached, "Inactive(file)": cached}
    lines = []
    for line in Path("/proc/meminfo").read_text().splitlines():
        name = line.partition(":")[0]
        kept = not line.endswith("kB") or name == "Hugepagesize"
        lines.append(line if kept else f"{name + ':':<16}{int(sizes.get(name, 0)) // 1024:>11} kB")
    # The file is bind-mounted, so it cannot be replaced; one write of a constant length never shows it empty.
    descriptor = os.open(folder / "meminfo", os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        os.write(descriptor, "".join(f"{line}\n" for line in lines).encode())
    finally:
        os.close(descriptor)


def _gids(link):
    """Link-local first, then IPv4; each twice, for RoCE v1 and v2."""
    mac = bytes.fromhex(link["address"].replace(":", ""))
    local = ipaddress.IPv6Address(b"\xfe\x80" + bytes(6) + bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:])
    ipv4 = [ipaddress.IPv4Address(one["local"]) for one in link["addr_info"] if one["family"] == "inet"]
    numbers = [int(local), *(0xFFFF << 32 | int(address) for address in ipv4)]
    return [number for number in numbers for _ in range(2)]


def write_rdma(folder, links):
    """Make /sys/class/infiniband agree with the node's real interfaces."""
    for name, (interface, pci) in RDMA_DEVICES.items():
        device, link = folder / "infiniband" / name, links.get(interface)
        if link is None:
            shutil.rmtree(device, ignore_errors=True)
            continue
        if not device.exists():
            (folder / "pci" / pci / "net" / interface).mkdir(parents=True, exist_ok=True)
            (folder / "pci" / pci / "infiniband" / name).mkdir(parents=True, exist_ok=True)
            device.mkdir(parents=True)
            (device / "device").symlink_to(f"/lab/hardware/pci/{pci}")
        port, up, gids = device / "ports/1", "LOWER_UP" in link["flags"], _gids(link)
        replace(port / "state", "4: ACTIVE\n" if up else "1: DOWN\n")
        replace(port / "phys_state", "5: LinkUp\n" if up else "3: Disabled\n")
        replace(port / "rate", "200 Gb/sec (2X NDR)\n" if up else "40 Gb/sec (4X QDR)\n")
        replace(port / "link_layer", "Ethernet\n")
        for slot in range(GID_SLOTS):
            gid = gids[slot] if slot < len(gids) else 0
            replace(port / f"gids/{slot}", gid.to_bytes(16).hex(":", 2) + "\n")
            # The kernel fails a read of an empty slot's attributes; a missing file is the nearest thing.
            for kind, text in (("types", "RoCE v2" if slot % 2 else "IB/RoCE v1"), ("ndevs", interface)):
                if gid:
                    replace(port / f"gid_attrs/{kind}/{slot}", f"{text}\n")
                else:
                    (port / f"gid_attrs/{kind}/{slot}").unlink(missing_ok=True)
