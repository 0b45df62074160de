"""QQ's mention syntax, and the inline tags that request media or speech."""

import re
from collections.abc import Iterator

from ...domain.content import Attachment, AttachmentKind
from ..markdown import Dialect, MarkdownDialect

_ATTACHMENT_KINDS: dict[str, AttachmentKind] = {"img": "image", "video": "video", "voice": "voice", "file": "file"}
_USER_TAG = r'<qqbot-at-user id="[0-9A-Z]{1,128}" ?/>'
OPENING_TAG = re.compile(r"\\?<qq(?:img|video|voice|file|say)>")
# Only HTTP URLs match, so that generated text cannot send a local file.
_LITERAL_OR_TAG = re.compile(
    r"\\.|```.*?(?:```|\Z)|`[^`\n]*`"
    r"|<qq(?P<kind>img|video|voice|file)>\s*(?P<url>https?://[^\s<>]+)\s*</qq(?P=kind)>"
    r"|<qqsay>(?P<speech>[^<]+)</qqsay>",
    re.DOTALL,
)


def split_at_tags(text: str, *, attach_media: bool) -> Iterator[tuple[str, Attachment | str | None]]:
    """Yield each segment of `text` with what follows it: an attachment, text to speak, or None at the end.

    Unless `attach_media` is true, a media tag stays in the text.
    """
    position = 0
    for match in _LITERAL_OR_TAG.finditer(text):
        if (attach_media and match["url"]) or match["speech"]:
            media = match["speech"] or Attachment(_ATTACHMENT_KINDS[match["kind"]], "media", url=match["url"])
            yield text[position : match.start()], media
            position = match.end()
    yield text[position:], None


class QQTextDialect(Dialect):
    crowd = re.compile(r"<(?=qqbot-)|@(?=everyone)")
    mention = re.compile(r"<qqbot-|<[@#](?=!?\w)|@(?=everyone)")
    mentions_in_urls = True


class QQMarkdownDialect(MarkdownDialect):
    crowd = re.compile(rf"(?!{_USER_TAG})<(?=qqbot-at-)|@(?=everyone)")
    mention = QQTextDialect.mention
    user_mention = re.compile(_USER_TAG)
    tokens = re.compile(r"<qqbot-(?:at-user|at-everyone|cmd-enter|cmd-input)\b[^<>`\n]*/>")
    mentions_in_urls = True

    def mention_user(self, inner: str, user_id: str) -> str | None:
        tag = f'<qqbot-at-user id="{user_id}" />'
        return tag if self.user_mention.fullmatch(tag) else None
