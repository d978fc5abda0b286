"""The link from an alert to its kind's section of the manual."""

from msgspec.structs import asdict

from schemas.incidents import AnomalyEvent, LinkedEvent, encode_json


def docs_url(page_url: str, kind: str) -> str:
    return f"{page_url}#{kind}"


def linked(event: AnomalyEvent, body: bytes, page_url: str) -> tuple[LinkedEvent, bytes]:
    """The stored bytes are kept, since a newer worker may have written fields that we don't know."""
    url = docs_url(page_url, event.data.kind)
    return LinkedEvent(**asdict(event), docsurl=url), b'%s,"docsurl":%s}' % (
        body[:-1],
        encode_json(url),
    )
