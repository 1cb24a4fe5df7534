"""Usage: firecracker_stand_in.py SOCKET [JAILED_USER]

Answers Firecracker's API, maps memory and writes snapshots as it does, with tests/pvh/guest.c
played on standard input and output. It needs no KVM. test_firecracker.py holds both to one set of
tests.
"""

import array
import ctypes
import json
import mmap
import os
import select
import socket
import sys

from harness import GIB, MIB, PAGE
from microvm import BALLOON, FILL, PEEK, POKE, QUEUE, SUM

LOW, HIGH = 3 * GIB, 4 * GIB
MAP_FIXED, MAP_NORESERVE, CLONE_NEWNS, MS_REC_SLAVE = 0x10, 0x4000, 0x20000, 0x84000
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


def map_private(length, flags, fd=-1, offset=0, at=None):
    flags |= mmap.MAP_PRIVATE | (mmap.MAP_ANONYMOUS if fd < 0 else 0)
    return libc.mmap(at, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)


class Refusal(Exception):
    pass


class Vm:
    state, config, tally, parts = "Not started", {}, 0, []

    def map_ram(self, fd=-1):
        size = self.config["mem_size_mib"] * MIB
        self.parts = [(map_private(length, MAP_NORESERVE, fd, offset), length)
                      for offset, length in ((0, min(size, LOW)), (LOW, size - LOW)) if length > 0]

    def host(self, address):
        return self.parts[0][0] + address if address < LOW else self.parts[1][0] + address - HIGH

    def word(self, address):
        return ctypes.c_uint32.from_address(self.host(address))

    def perform(self, command, address, count, seed):
        self.tally += 1
        if command == FILL:
            words = array.array("Q", (seed * (i + 1) % 2**64 for i in range(count * PAGE // 8)))
            ctypes.memmove(self.host(address), words.tobytes(), count * PAGE)
        elif command == SUM:
            words = array.array("Q", ctypes.string_at(self.host(address), count * PAGE))
            return sum(word * (2 * i + 1) for i, word in enumerate(words)) % 2**64
        elif command == POKE and address == BALLOON + 0x50:
            first = self.word(self.word(QUEUE).value).value * PAGE
            map_private(self.word(QUEUE + 8).value // 4 * PAGE, MAP_FIXED, at=self.host(first))
            self.word(QUEUE + 2 * PAGE).value = 1 << 16
        elif command == POKE and address < LOW:
            self.word(address).value = count
        return self.word(address).value if command == PEEK else self.tally - 1

    def create(self, body):
        if self.state != "Paused":
            raise Refusal("save/restore unavailable while running")
        with open(body["snapshot_path"], "w") as file:
            json.dump([self.config, self.tally], file)
        try:
            with open(body["mem_file_path"], "wb") as file:
                for address, length in self.parts:
                    file.write((ctypes.c_char * length).from_address(address))
        except OSError as error:
            raise Refusal(f"Cannot perform open on the memory backing file: {error}") from None

    def load(self, body):
        try:
            with open(body["snapshot_path"]) as file:
                self.config, self.tally = json.load(file)
        except OSError as error:
            raise Refusal(f"Failed to open snapshot file: {error.strerror}") from None
        self.map_ram(os.open(body["mem_backend"]["backend_path"], os.O_RDONLY))
        self.word(QUEUE).value  # a load reads the devices' queues
        self.state = "Running" if body.get("resume_vm") else "Paused"

    def answer(self, path, body):
        if path == "/":
            return {"state": self.state}
        if path == "/version":
            return {"firecracker_version": "stand-in"}
        if path == "/vm/config":
            return {"machine-config": self.config, "drives": []}
        if path == "/machine-config":
            self.config = body
        elif path == "/actions":
            self.map_ram()
            ctypes.memmove(self.host(0xE0000), b"RSD PTR ", 8)
            self.state = "Running"
        elif path == "/vm":
            self.state = "Paused" if body["state"] == "Paused" else "Running"
        elif path.startswith("/snapshot/"):
            getattr(self, path.split("/")[2])(body)
        return None


def serve(vm, client, requests):
    """Answers one request, and returns False once the client has gone."""
    line, length = requests.readline().split(), 0
    while (header := requests.readline().lower()).strip():
        length = int(header.split(b":")[1]) if header.startswith(b"content-length") else length
    if not line:
        return False
    try:
        reply = vm.answer(line[1].decode(), length and json.loads(requests.read(length)))
        status = 200 if reply else 204
    except Refusal as refusal:
        status, reply = 400, {"fault_message": str(refusal)}
    text = json.dumps(reply) if reply else ""
    header = f"Content-Length: {len(text)}\r\n" if reply else ""
    client.sendall(f"HTTP/1.1 {status} \r\n{header}\r\n{text}".encode())
    return True


def enter_jail(user):
    os.makedirs("run")
    for folder in ".", "run":
        os.chown(folder, user, user)
    assert libc.unshare(CLONE_NEWNS) == 0 and libc.mount(None, b"/", None, MS_REC_SLAVE, None) == 0
    os.chroot(".")
    os.setgid(user)
    os.setuid(user)


def main(path, user=None):
    if user:
        enter_jail(int(user))
    vm, listener, clients = Vm(), socket.socket(socket.AF_UNIX), {}
    listener.bind(path)
    listener.listen()
    while True:
        for ready in select.select([listener, *clients, *[0] * (vm.state == "Running")], [], [])[0]:
            if ready is listener:
                client = listener.accept()[0]
                clients[client] = client.makefile("rb", buffering=0)
            elif ready == 0:
                result = vm.perform(*(int(number, 16) for number in os.read(0, 100).split()))
                os.write(1, b"=%x\n" % result)
            else:
                try:
                    stays = serve(vm, ready, clients[ready])
                except ConnectionError:
                    stays = False
                if not stays:
                    del clients[ready]


if __name__ == "__main__":
    main(*sys.argv[1:])
