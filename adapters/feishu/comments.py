"""Document comments. `Target.id` is `doc/TYPE/TOKEN`, and `Target.thread` is the comment id."""

from typing import Any

from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, refused
from .api import OpenApi, ResponseBody
from .requests import get_text

MAX_PAGES = 10


def is_document(target: Target) -> bool:
    return target.id.startswith("doc/")


async def post_reply(api: OpenApi, call: Call) -> ReceiptPart:
    if call.unit.attachment:
        raise refused("permission", "a document comment takes only text")
    if call.is_possibly_sent and not call.unit.is_idempotent:
        raise refused("permission", "a document comment has no idempotency key, so a retry could post a duplicate")
    body = await _request_replies(api, "POST", call.target, call=call, json=_build_reply(call))
    return ReceiptPart(body.get_field("reply_id"), call.thread)


async def edit_reply(api: OpenApi, call: Call, subject: ReceiptPart) -> None:
    await _request_replies(api, "PUT", call.target, f"/{subject.platform_id}", call=call, json=_build_reply(call))


async def delete_reply(api: OpenApi, call: Call, subject: ReceiptPart) -> None:
    # The error code for a deleted reply is undocumented, so check first that the reply exists.
    if await fetch_reply_text(api, call.target, subject.platform_id) is not None:
        await _request_replies(api, "DELETE", call.target, f"/{subject.platform_id}", call=call)


async def fetch_reply_text(api: OpenApi, target: Target, reply_id: str | None) -> str | None:
    """Return the text of reply `reply_id` (of the comment itself if that is None), or None if it was deleted."""
    query = {"page_size": "100"}
    for _ in range(MAX_PAGES):
        page = (await _request_replies(api, "GET", target, query=query)).data or {}
        for reply in page.get("items") or ():
            if reply_id in (None, reply["reply_id"]):
                return "".join(map(_get_element_text, reply["content"]["elements"])).strip()
        if not page.get("has_more"):
            return None
        query["page_token"] = page["page_token"]
    raise refused("permission", f"this comment has more than {MAX_PAGES} pages of replies")


def _get_element_text(element: Json) -> str:
    return (element.get("text_run") or {}).get("text") or (element.get("docs_link") or {}).get("url") or ""


def _build_reply(call: Call) -> Json:
    return {"content": {"elements": [{"type": "text_run", "text_run": {"text": get_text(call.unit)}}]}}


async def _request_replies(
    api: OpenApi, method: str, target: Target, suffix: str = "", query: Json | None = None, **options: Any
) -> ResponseBody:
    _, file_type, token = target.id.split("/")
    path = f"drive/v1/files/{token}/comments/{target.thread}/replies{suffix}"
    return await api.request(method, path, params={"file_type": file_type, **(query or {})}, **options)
