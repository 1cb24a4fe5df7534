"""The ways in which real registries and their proxies go wrong, as faults for a Front."""

import json

import front
from front import Reply

PAGE_OF_HTML = b"<html><body>We will be back soon.</body></html>\n"


def registry_error(status, code, headers=None):
    body = json.dumps({"errors": [{"code": code}]}).encode()
    return lambda request, answer: Reply(status, headers or {}, body)


def for_blobs(fault):
    return lambda request, answer: fault(request, answer) if "/blobs/" in request.path else answer()


def lie(request, answer):
    """All is as it should be, but for the bytes."""
    reply = answer()
    reply.body = reply.body.translate(bytes(range(1, 256)) + b"\0")
    return reply


def lie_in_part(request, answer):
    """A fitting range of a file of another length."""
    first, last = request.ranges[0] if request.ranges else (0, 99)
    return Reply(206, {"Content-Range": f"bytes {first}-{last}/{1 << 40}"}, b"?" * (last + 1 - first))


def html(request, answer):
    return Reply(200, {"Content-Type": "text/html"}, PAGE_OF_HTML)


def redirect_to(path):
    return front.refuse(302, {"Location": path})


def with_maintenance_pages(fault):
    """The pages that the redirects below lead to. They stay when the trouble is over."""
    def serve(request, answer):
        page = {"/maintenance.html": html, "/ranged.html": lie_in_part}.get(request.path, fault)
        return page(request, answer)
    return serve


# Each with what a mount must say of it.
WRONG_FOR_A_WHILE = {
    "404": (front.refuse(404), "answered 404"),
    "BLOB_UNKNOWN": (for_blobs(registry_error(404, "BLOB_UNKNOWN")), "404 BLOB_UNKNOWN"),
    "410": (front.refuse(410), "answered 410"),
    "416": (front.refuse(416), "cut short"),
    "501": (front.refuse(501), "answered 501"),
    "an empty 200": (front.refuse(200), "empty body"),
    "an empty 204": (front.refuse(204), "lacks bytes"),
    "a page of HTML": (html, "a web page"),
    "a redirect to a page of HTML": (redirect_to("/maintenance.html"), "a web page"),
    "a redirect to a page with ranges": (redirect_to("/ranged.html"), "not a layer|file has"),
    "a redirect in a circle": (redirect_to("/v2/"), "redirects"),
    "a 206 without its range": (lambda request, answer: Reply(206, {}, b"?"), "Content-Range"),
    "wrong bytes": (lie, "not a layer|wrong bytes"),
    "wrong bytes after a right header": (front.for_layers(lie), "wrong bytes"),
}
