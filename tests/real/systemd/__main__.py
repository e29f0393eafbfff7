"""Boots Debian in an emulator once for each scenario, and prints the result of each check."""

import argparse
import subprocess
import sys
from pathlib import Path

from tests.real.systemd import image
from tests.real.systemd.scenarios import SCENARIOS

_BOOT_SECS = 3600


def boot(root, disk, scenario, console):
    """True if the scenario came to its end, and passed."""
    options = "root=/dev/vda rw console=ttyS0 quiet mitigations=off systemd.show_status=0"
    # The guest's clock counts instructions, so a busy host causes no time-out in it.
    machine = "-accel tcg -icount shift=0,sleep=off -cpu Nehalem -smp 1 -m 2048 -nic none"
    command = [
        *f"timeout --foreground {_BOOT_SECS} qemu-system-x86_64 {machine}".split(),
        *("-display", "none", "-monitor", "none", "-no-reboot", "-serial", "stdio"),
        *("-kernel", max(root.glob("boot/vmlinuz-*"))),
        *("-initrd", max(root.glob("boot/initrd.img-*"))),
        *("-append", f"{options} systemd.setenv=SCENARIO={scenario}"),
        *("-drive", f"file={disk},format=raw,if=virtio,snapshot=on"),
    ]
    results = []
    with (
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as emulator,
        console.open("wb", buffering=0) as log,
    ):
        for line in emulator.stdout:
            log.write(line)
            if line.startswith((b"ok ", b"FAILED ", b"END")):
                results.append(line.split()[0])
                print(line.decode(errors="replace").rstrip(), flush=True)
    return b"END" in results and b"FAILED" not in results


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.real.systemd", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds a Debian root, named debian")
    parser.add_argument("scenarios", nargs="*", help=f"any of {', '.join(SCENARIOS)}; else all")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - SCENARIOS.keys():
        parser.error(f"no such scenario: {', '.join(unknown)}")
    folder = arguments.folder.resolve()
    root, disk = folder / "debian", folder / "disk.img"
    image.build(root, disk)
    failed = []
    for scenario in arguments.scenarios or SCENARIOS:
        console = folder / f"{scenario}.log"
        print(f"{scenario}: the journal is in {console}", flush=True)
        if not boot(root, disk, scenario, console):
            failed.append(scenario)
    print(f"Failed: {', '.join(failed)}" if failed else "All passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
