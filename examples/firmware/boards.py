#!/usr/bin/env python3
"""Runs the firmware `boards` on three emulated boards, and carries the bytes between their UARTs.

cargo build --release --bin boards
./boards.py target/thumbv7em-none-eabihf/release/boards --noise 0.003
"""

import argparse
import collections
import contextlib
import itertools
import random
import selectors
import socket
import subprocess
from collections.abc import Iterator

BOARDS = 3


@contextlib.contextmanager
def board(
    image: str, rank: int, timeout: int, ports: list[socket.socket]
) -> Iterator[subprocess.Popen[str]]:
    command = ["qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-nic", "none"]
    command += ["-semihosting-config", "enable=on,target=native", "-kernel", image]
    command += ["-device", f"loader,addr=0x20008000,data={rank | timeout << 8},data-len=2"]
    descriptors = [port.fileno() for port in ports]
    for each in descriptors:
        command += ["-chardev", f"socket,id=port{each},fd={each}", "-serial", f"chardev:port{each}"]
    with subprocess.Popen(command, pass_fds=descriptors, stdout=subprocess.PIPE, text=True) as qemu:
        try:
            yield qemu
        finally:
            qemu.kill()


def damage(data: bytes, noise: float, counts: collections.Counter[str]) -> bytes:
    arrived = bytearray()
    for byte in data:
        harms = {"flipped": [byte ^ 1 << random.randrange(8)], "lost": [], "repeated": [byte] * 2}
        harm = random.choice(list(harms)) if random.random() < noise else "intact"
        counts[harm] += 1
        arrived.extend(harms.get(harm, [byte]))
    return bytes(arrived)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("--noise", type=float, default=0, help="the share of bytes to damage")
    parser.add_argument("--timeout", type=int, default=30, choices=range(256), metavar="SECONDS")
    arguments = parser.parse_args()
    random.seed(0)
    # For each UART: the board's end, and ours.
    wires = {pair: socket.socketpair() for pair in itertools.permutations(range(BOARDS), 2)}
    counts: collections.Counter[str] = collections.Counter()
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for (rank, peer), (_, ours) in wires.items():
            selector.register(ours, selectors.EVENT_READ, (ours, wires[peer, rank][1]))
        for rank in range(BOARDS):
            ports = [ends[0] for (owner, _), ends in wires.items() if owner == rank]
            qemu = stack.enter_context(board(arguments.image, rank, arguments.timeout, ports))
            assert qemu.stdout
            selector.register(qemu.stdout, selectors.EVENT_READ, (qemu.stdout, None))
        while len(selector.get_map()) > len(wires):
            for key, _ in selector.select():
                source, destination = key.data
                if destination:
                    destination.sendall(damage(source.recv(4096), arguments.noise, counts))
                else:
                    print(source.readline().strip() or "a board stopped")
                    selector.unregister(source)
    print("bytes:", ", ".join(f"{count} {harm}" for harm, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
