"""The stand-in for S3, for those who may also list and delete. Its pages are short."""

import contextlib
import threading
import time
import urllib.parse
from xml.sax.saxutils import escape

from front import Reply
from servers import S3_BUCKET
from test_remote_s3 import StandIn, is_signed_rightly

PAGE_KEYS = 2
TOKEN = "after+/= "


class ListingStandIn(StandIn):
    lock = threading.Lock()  # so that no object is seen half written

    def answer(self, request):
        path, _, query = request.path.partition("?")
        if is_signed_rightly(request) and path == f"/{S3_BUCKET}/":
            return self.list(dict(urllib.parse.parse_qsl(query)))
        if is_signed_rightly(request) and request.method == "DELETE" and not query:
            (self.source / path[1:]).unlink(missing_ok=True)
            return Reply(204)
        with self.lock:
            reply = super().answer(request)
        return Reply(404) if reply.status == 403 and b"AccessDenied" in reply.body else reply

    def list(self, query):
        root, after = self.source / S3_BUCKET, query.get("continuation-token", TOKEN)[len(TOKEN):]
        found = {}
        for file in root.rglob("*"):
            key = urllib.parse.unquote(str(file.relative_to(root)))
            with contextlib.suppress(FileNotFoundError):
                if key.startswith(query["prefix"]) and key > after and file.is_file():
                    found[key] = file.stat()
        keys = sorted(found)[:PAGE_KEYS]
        text = f"<ListBucketResult><IsTruncated>{str(len(found) > PAGE_KEYS).lower()}</IsTruncated>"
        if len(found) > PAGE_KEYS:
            text += f"<NextContinuationToken>{TOKEN}{escape(keys[-1])}</NextContinuationToken>"
        for key in keys:
            written = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(found[key].st_mtime))
            text += (f"<Contents><Key>{escape(key)}</Key><LastModified>{written}</LastModified>"
                     f"<Size>{found[key].st_size}</Size></Contents>")
        return Reply(200, {}, f"{text}</ListBucketResult>".encode())
