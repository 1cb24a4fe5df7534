"""The names and keys of an encrypted remote, from docs/format.md alone. It checks no GCM tag."""

import hmac
import struct
import subprocess

SALT, DATA, CHUNK = 16, 4096, 4136


def derive(key, purpose, salt):
    return hmac.digest(hmac.digest(salt, key, "sha256"), f"layerfs 1 {purpose}\1".encode(), "sha256")


class Secret:
    def __init__(self, path):
        self.bytes = bytes.fromhex(path.read_text())

    def alias(self, hex_id):
        return derive(self.bytes, "alias", bytes.fromhex(hex_id)).hex()

    def file_key(self, path, salt):
        owner = bytes.fromhex(path.split("/")[1][:64])
        return derive(derive(self.bytes, "key", owner), f"file {path}", salt)

    def keys_and_nonces(self, path, sealed):
        return [(self.file_key(path, sealed[at:at + SALT]), struct.pack("<Q4x", at // CHUNK))
                for at in range(0, len(sealed), CHUNK)]

    def open_chunk(self, path, sealed, number):
        """Returns the file's length, and the chunk's data. GCM counts from 2."""
        key, nonce = self.keys_and_nonces(path, sealed)[number]
        plain = subprocess.run(
            ["openssl", "enc", "-aes-256-ctr", "-K", key.hex(), "-iv", nonce.hex() + "00000002"],
            input=sealed[number * CHUNK + SALT:][:8 + DATA], check=True, capture_output=True).stdout
        return struct.unpack("<Q", plain[:8])[0], plain[8:]
