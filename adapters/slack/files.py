"""Uploads files, and shares them in one message."""

import asyncio

from msgspec import Struct

from ...domain.batch import Unit
from ...domain.content import Attachment
from ...domain.receipt import ReceiptPart
from ...domain.value import Json
from ..call import Call, PlatformError
from ..support.message_metadata import before_posting
from .api import WebApi
from .requests import build_thread_fields


class _UploadUrlResponse(Struct):
    upload_url: str
    file_id: str


async def upload_files(api: WebApi, call: Call) -> Json:
    """Return the first file's id and title, with those of the others under `album`."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_upload_file(api, call, attachment)) for attachment in call.unit.attachments]
    except* PlatformError as errors:
        raise errors.exceptions[0] from None
    first, *others = (task.result() for task in tasks)
    return first | {"album": others} if others else first


def list_uploads(unit: Unit) -> list[Json]:
    """Return the `files` argument for a prepared `unit`."""
    uploads = [unit.prepared, *unit.prepared.get("album", ())] if unit.prepared else []
    return [{"id": upload["file"], "title": upload["title"]} for upload in uploads]


async def share_files(api: WebApi, call: Call, channel: str) -> list[ReceiptPart]:
    """Return one part for each file. Slack shares them asynchronously, and does not return the message's ts."""
    thread_fields, uploads = build_thread_fields(call), list_uploads(call.unit)
    if thread_fields and not call.thread:  # A file cannot be shared under a reply.
        with before_posting(call):
            thread_fields = {"thread_ts": await api.get_thread_root(channel, thread_fields["thread_ts"])}
    request = {"files": uploads, "channel_id": channel, **thread_fields}
    await api.post_json("files.completeUploadExternal", request, object, call)
    return [ReceiptPart(upload["id"], thread=thread_fields.get("thread_ts")) for upload in uploads]


async def _upload_file(api: WebApi, call: Call, attachment: Attachment) -> Json:
    content, name = await call.read(attachment), attachment.name or attachment.kind
    response = await api.post_form("files.getUploadURLExternal", filename=name, length=str(len(content)))
    upload = response.json(_UploadUrlResponse)
    response = await api.http.request("POST", upload.upload_url, data=content, body_format="text")
    if not response.ok:
        raise PlatformError(response.failure("the file upload was rejected"))
    return {"file": upload.file_id, "title": name}
