"""Reads and writes a repository of a registry on loopback, as other tools than layerfs do."""

import hashlib
import json
import urllib.request

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"


def digest_of(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Repository:
    def __init__(self, host, name):
        self.root = f"http://{host}"
        self.url = f"{self.root}/v2/{name}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send(self, method, url, body=None, content_type="application/octet-stream"):
        headers = {"Accept": f"{MANIFEST}, {INDEX}", "Content-Type": content_type}
        with self.opener.open(urllib.request.Request(url, body, headers, method=method)) as answer:
            return answer.read(), answer.headers

    def get(self, path):
        return self.send("GET", f"{self.url}/{path}")[0]

    def tags(self):
        return sorted(json.loads(self.get("tags/list"))["tags"])

    def blobs(self, tag):
        """The descriptors in a manifest."""
        return json.loads(self.get(f"manifests/{tag}"))["layers"]

    def put_blob(self, data, media_type=None):
        session = self.send("POST", f"{self.url}/blobs/uploads/", b"")[1]["Location"]
        self.send("PUT", f"{self.root}{session}&digest={digest_of(data)}", data)
        return {"mediaType": media_type, "digest": digest_of(data), "size": len(data)}

    def put_manifest(self, text, tag=None):
        """Returns its descriptor."""
        media_type = json.loads(text)["mediaType"]
        self.send("PUT", f"{self.url}/manifests/{tag or digest_of(text)}", text, media_type)
        return {"mediaType": media_type, "digest": digest_of(text), "size": len(text)}

    def describe(self, tag):
        return self.put_manifest(self.get(f"manifests/{tag}"))

    def put_index(self, entries, tag=None):
        index = {"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}
        return self.put_manifest(json.dumps(index).encode(), tag)

    def put_image(self):
        config = self.put_blob(b'{"os":"linux"}', "application/vnd.oci.image.config.v1+json")
        layer = self.put_blob(bytes(1024), "application/vnd.oci.image.layer.v1.tar")
        image = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]}
        return self.put_manifest(json.dumps(image).encode())
