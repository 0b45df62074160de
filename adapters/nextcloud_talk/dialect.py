"""Talk's Markdown and mentions."""

import re

from ..markdown import MarkdownDialect

_ACTOR_ID = re.compile(r"(users|guests|emails|federated_users)/([\w@.' -]{1,255})", re.ASCII)


class TalkMarkdown(MarkdownDialect):
    # Nextcloud ends a mention at the first non-ASCII letter, so `@allô` mentions `@all`.
    crowd = re.compile(r'@(?="?all(?![^\W_])|"(?:federated_)?(?:group|team)/)', re.IGNORECASE | re.ASCII)

    def mention_user(self, inner: str, user_id: str) -> str | None:
        if (match := _ACTOR_ID.fullmatch(user_id)) is None or match[2].lower() == "all":
            return None
        actor_type, name = match.groups()
        return f'@"{name}"' if actor_type == "users" else f'@"{actor_type.removesuffix("s")}/{name}"'

    def join(self, pieces: list[str]) -> str:
        for index in range(1, len(pieces)):
            # Nextcloud ignores a mention that directly follows a letter or a bracket.
            if pieces[index].startswith('@"') and pieces[index - 1][-1:].strip():
                pieces[index] = " " + pieces[index]
        return super().join(pieces)
