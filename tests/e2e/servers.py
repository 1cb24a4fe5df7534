"""Real servers on loopback for the tests of remotes: docker-registry, nginx and SeaweedFS."""

import base64
import contextlib
import json
import os
import pwd
import socket
import subprocess

import harness

USER, PASSWORD = "fleet", "correct-horse-battery"
S3_BUCKET, S3_KEY, S3_SECRET = "snapshots", "AKIDLAYERFS", "secret/with+odd=characters"
S3_ENVIRONMENT = {"AWS_ACCESS_KEY_ID": S3_KEY, "AWS_SECRET_ACCESS_KEY": S3_SECRET,
                  "AWS_REGION": "eu-west-1"}
PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")


def client_environment(folder):
    """The process's own, but with no credentials, endpoints or proxies of whoever runs the test."""
    kept = {name: value for name, value in os.environ.items()
            if not name.startswith(("AWS_", "SSL_CERT_")) and name.lower() not in PROXY_VARIABLES}
    return {**kept, "DOCKER_CONFIG": str(folder / "docker"),
            "AWS_CONFIG_FILE": str(folder / "aws/config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "aws/credentials")}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def make_certificate(folder, address="127.0.0.1"):
    """Returns the paths of a self-signed certificate and of its key."""
    certificate, key = folder / f"{address}.crt", folder / f"{address}.key"
    subprocess.run(["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                    "ec_paramgen_curve:P-256", "-nodes", "-days", "2", "-subj", "/CN=test",
                    "-addext", f"subjectAltName=IP:{address}", "-out", certificate, "-keyout", key],
                   check=True, capture_output=True)
    return certificate, key


def basic(user=USER, password=PASSWORD):
    return base64.b64encode(f"{user}:{password}".encode()).decode()


def write_docker_config(folder, config):
    (folder / "docker").mkdir(exist_ok=True)
    (folder / "docker/config.json").write_text(json.dumps(config))


class Server:
    """A process that listens on self.port. It can be stopped and started again."""

    def __init__(self, folder, port):
        folder.mkdir(exist_ok=True)
        self.folder, self.port, self.host = folder, port, f"127.0.0.1:{port}"
        self.argv, self.process = [], None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(self.argv, stdin=subprocess.DEVNULL, stdout=log,
                                            stderr=log, cwd=self.folder,
                                            env=client_environment(self.folder))
        try:
            harness.wait_for(self._is_up, f"{self.argv[0]} to listen")
        except BaseException:
            self.stop()
            raise

    def stop(self):
        harness.stop(self.process)

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _is_up(self):
        if self.process.poll() is not None:
            raise AssertionError(f"{self.argv[0]} ended: {(self.folder / 'log').read_text()}")
        return self.is_ready()


class Registry(Server):
    """`tls` is a certificate and its key. With `login`, only USER gets in."""

    def __init__(self, folder, tls=None, login=False, deletes=False):
        super().__init__(folder, *free_ports(1))
        config = {"version": "0.1", "log": {"level": "error"},
                  "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
                  "http": {"addr": self.host, "secret": "shared", "relativeurls": True}}
        if deletes:
            config["storage"]["delete"] = {"enabled": True}
        if tls:
            config["http"]["tls"] = {"certificate": str(tls[0]), "key": str(tls[1])}
            config["http"]["relativeurls"] = False
        if login:
            subprocess.run([harness.need_program("htpasswd"), "-Bbc", "-C", "4", folder / "users",
                            USER, PASSWORD], check=True, capture_output=True)
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "users")}}
        (folder / "config.yml").write_text(json.dumps(config))
        self.argv = [harness.need_program("docker-registry"), "serve", folder / "config.yml"]

    def blob_path(self, digest):
        return self.folder / f"data/docker/registry/v2/blobs/sha256/{digest[:2]}/{digest}/data"


class Nginx(Server):
    """Serves the folder `root`. With `http2`, its log has the protocol of each request."""

    def __init__(self, folder, root, tls=None, http2=False):
        super().__init__(folder, *free_ports(1))
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        secure = f" ssl; ssl_certificate {tls[0]}; ssl_certificate_key {tls[1]}" if tls else ""
        log = f"{folder}/log brief" if http2 else "off"
        scratch = "".join(f"{kind}_temp_path {folder}; "
                          for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (folder / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid {folder}/pid;
            user {pwd.getpwuid(os.geteuid()).pw_name};
            events {{}}
            http {{
                log_format brief $server_protocol; access_log {log}; sendfile on; {scratch}
                server {{ listen {self.host}{" http2" * http2}{secure}; root {root}; }}
            }}""")
        self.argv = [harness.need_program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"]


class Seaweed(Server):
    """S3, with the one bucket S3_BUCKET."""

    def __init__(self, folder):
        services = [f"-{name}.port{kind}" for name in ("s3", "master", "volume", "filer")
                    for kind in ("", ".grpc")]
        ports = free_ports(len(services))
        super().__init__(folder, ports[0])
        (folder / "s3.json").write_text(json.dumps({"identities": [{
            "name": USER, "credentials": [{"accessKey": S3_KEY, "secretKey": S3_SECRET}],
            "actions": ["Admin", "Read", "Write", "List"]}]}))
        self.argv = [harness.need_program("weed"), "server", f"-dir={folder}", "-ip=127.0.0.1",
                     "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false",
                     "-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0",
                     "-s3", "-s3.port.iceberg=0", f"-s3.config={folder}/s3.json",
                     f"-s3.localSocket={folder}/s3.sock", f"-filer.localSocket={folder}/filer.sock",
                     *(f"{service}={port}" for service, port in zip(services, ports))]

    def is_ready(self):
        if not super().is_ready():
            return False
        self.put("")
        return self.put("/ready", "-d", "yes")

    def put(self, key, *arguments):
        return subprocess.run(
            ["curl", "-sf", "-m", "5", "-X", "PUT", "--aws-sigv4", "aws:amz:eu-west-1:s3", "-u",
             f"{S3_KEY}:{S3_SECRET}", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD",
             *arguments, f"http://{self.host}/{S3_BUCKET}{key}"],
            env=client_environment(self.folder), capture_output=True, check=False).returncode == 0
