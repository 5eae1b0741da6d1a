"""Machines made of namespaces, on a bridge that leads nowhere else."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.toy import ROOT, wait_until

GATEWAY = "10.77.0.1"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Each machine has its own folder at /tmp. What the tests need from the real /tmp stays in view.
BOOT = """
set -e
disk=$0; hostname "$1"; shift
for kept in "$@"; do mount --bind --mkdir "$kept" "$disk/${kept#/tmp/}"; done
awk -F: -v OFS=: '$1 == "root" {$2 = "*"; $6 = "/tmp/home"; $7 = "/bin/bash"} 1' /etc/passwd \
    > "$disk/passwd"
mount --bind "$disk/passwd" /etc/passwd
mount --rbind "$disk" /tmp
mount -t tmpfs none /dev/shm
mount -t tmpfs none /run
mkdir /run/sshd
ip link set lo up
touch /tmp/booted
sleep infinity & wait
"""


class Machine:
    """`ray stop` kills by name, so each has its own processes as well as its own network."""

    def __init__(self, name, folder):
        self.name, self.disk = name, folder / name
        self.home = self.disk / "home"
        self.home.mkdir(parents=True)
        kept = [str(x) for x in (ROOT, Path(sys.prefix)) if x.is_relative_to("/tmp")]
        namespaces = ["--net", "--pid", "--uts", "--mount-proc", "--fork", "--kill-child"]
        self.process = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", BOOT, self.disk, name, *kept]
        )
        wait_until((self.disk / "booted").exists, self.process)

    def start(self, script):
        spaces = f"/proc/{self.process.pid}/ns"
        enter = [f"--net={spaces}/net", f"--uts={spaces}/uts", f"--mount={spaces}/mnt"]
        return subprocess.Popen(
            ["nsenter", *enter, f"--pid={spaces}/pid_for_children", "bash", "-ec", script],
            env={"HOME": "/tmp/home", "PATH": f"{sysconfig.get_path('scripts')}:{PATH}"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, script):
        process = self.start(script)
        output, _ = process.communicate(timeout=600)
        assert process.returncode == 0, output
        return output

    def power_off(self):
        self.process.kill()
        self.process.wait()

    def make_gateway(self):
        self.run(
            f"ip link add lan type bridge; ip addr add {GATEWAY}/24 dev lan; ip link set lan up; "
            "ssh-keygen -q -t ed25519 -N '' -f ~/key"
        )

    def join(self, gateway, address):
        ends = f"{self.name} netns {gateway.process.pid} type veth peer eth0"
        subprocess.run(f"ip link add {ends} netns {self.process.pid}".split(), check=True)
        gateway.run(f"ip link set {self.name} master lan up")
        self.run(
            f"ip addr add {address}/24 dev eth0; ip link set eth0 up; "
            f"ip route add default via {GATEWAY}"
        )

    def serve(self, gateway, address):
        """Join the gateway's network, and let its key log in."""
        self.join(gateway, address)
        (self.home / "authorized").write_text((gateway.home / "key.pub").read_text())
        self.run(
            "ssh-keygen -q -t ed25519 -N '' -f /tmp/host; "
            "/usr/sbin/sshd -f /dev/null -h /tmp/host -o AuthorizedKeysFile=authorized "
            "-o StrictModes=no -E /tmp/sshd.log"
        )
        self._lend_packages()

    def _lend_packages(self):
        """No registry can be reached, so pip finds the dependencies already installed."""
        folder = self.home / "gamrl-ray/.venv"
        venv.create(folder, symlinks=True)
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
        (folder / "pip.conf").write_text("[install]\nno-index = true\nno-build-isolation = false\n")
        seen_as = "/tmp/home/gamrl-ray/.venv"
        activate = folder / "bin/activate"
        activate.write_text(activate.read_text().replace(str(folder), seen_as))
        script = Path(sysconfig.get_path("scripts"), "ray").read_text().partition("\n")[2]
        (folder / "bin/ray").write_text(f"#!{seen_as}/bin/python\n{script}")
        (folder / "bin/ray").chmod(0o755)
