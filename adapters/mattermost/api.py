"""The API v4 client."""

from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from ...domain.failure import Failure, FailureKind
from ...domain.value import Json
from ..call import Call, PlatformError, refused
from ..http import Http, Response, base_url
from ..support.bounded_cache import put_bounded
from ..support.paging import Retry, call_once
from .payloads import Channel, User

PAGE_SIZE = 200
DUPLICATE_POST_DELETED = "api.post.deduplicate_create_post.failed_to_get"
USER_ID_PREFIX = "user:"
REQUIRED_PERMISSIONS = "create_post", "read_channel", "read_channel_content", "edit_post", "delete_post", "upload_file"

_KIND_BY_ERROR_ID: Mapping[str, FailureKind] = {
    "api.post.create_post.can_not_post_to_deleted.error": "permission",
    "api.post.patch_post.can_not_update_post_in_deleted.error": "permission",
    "api.post.update_post.permissions_time_limit.app_error": "permission",
    "api.post.create_post.root_id.app_error": "not_found",
    "api.post.create_post.channel_root_id.app_error": "not_found",
    "api.reaction.save.restricted_dm.error": "permission",
    "api.reaction.delete.restricted_dm.error": "permission",
    "app.reaction.save.save.too_many_reactions": "permission",
    # The name is not a system emoji, and custom emoji are off or do not include it.
    "api.emoji.disabled.app_error": "invalid_payload",
    "api.emoji.storage.app_error": "invalid_payload",
    "app.emoji.get_by_name.no_result": "invalid_payload",
    "api.post.deduplicate_create_post.pending": "conflict",
}


class _AppError(Struct):
    id: str
    message: str = ""


class _PostList(Struct):
    order: list[str]
    posts: dict[str, Json]


class _RoleAssignment(Struct):
    roles: str = ""


class _Role(Struct):
    permissions: list[str] | None = None


class RestApi:
    def __init__(self, http: Http, token: str, api_url: str) -> None:
        self.http = http
        self.base_url = base_url(str(base_url(api_url)).removesuffix("/api/v4")) / "api" / "v4"
        self.headers = {"Authorization": f"Bearer {token}"}
        self._current_user: User | None = None
        self._direct_channel_ids: dict[str, str] = {}

    def build_url(self, *route: str) -> URL:
        if not all(part.strip(".") and "/" not in part for part in route):
            raise refused("not_found", f"invalid Mattermost id in the route {route}")
        return self.base_url.joinpath(*route)

    async def request[T](self, method: str, url: URL, response_type: type[T], **options: Any) -> T:
        response = await self.http.request(method, url, headers=self.headers, **options)
        if not response.ok:
            raise PlatformError(_classify_error(response))
        return response.json(response_type)

    async def get[T](self, response_type: type[T], *route: str, **params: str | int) -> T:
        return await self.request("GET", self.build_url(*route), response_type, params=params)

    async def get_current_user(self) -> User:
        if self._current_user is None:
            self._current_user = await self.get(User, "users", "me")
        return self._current_user

    async def list_missing_permissions(self) -> list[str]:
        """Return those that no system, team or channel role of the bot grants. Tokens have no scopes."""
        assignments = [
            await self.get(_RoleAssignment, "users", "me"),
            *await self.get(list[_RoleAssignment], "users", "me", "teams", "members"),
            *await self.get(list[_RoleAssignment], "users", "me", "channel_members", page=0, per_page=200),
        ]
        names = sorted({name for assignment in assignments for name in assignment.roles.split()})
        roles = await self.request("POST", self.build_url("roles", "names"), list[_Role], json=names)
        granted = {permission for role in roles for permission in role.permissions or ()}
        return [permission for permission in REQUIRED_PERMISSIONS if permission not in granted]

    async def get_channel_id(self, call: Call) -> str:
        """Resolve a `call.target` of `@name` or `user:ID` to the id of the direct channel with that user."""
        chat = call.target.id
        if chat.startswith("@"):  # Not cached, because a username can be reassigned to another user.
            await call.wait_for_account_rate()
            user_id = (await self.get(User, "users", "username", chat[1:])).id
        elif (user_id := chat.removeprefix(USER_ID_PREFIX)) == chat:
            return chat
        if user_id not in self._direct_channel_ids:
            user_ids = [(await self.get_current_user()).id, user_id]
            channel = await self.request("POST", self.build_url("channels", "direct"), Channel, json=user_ids)
            put_bounded(self._direct_channel_ids, user_id, channel.id)
        return self._direct_channel_ids[user_id]

    async def paginate_posts(self, channel: str, since: float, retry: Retry = call_once) -> AsyncIterator[Json]:
        """Yield posts and replies, newest first, through the page that reaches `since`. A post can be repeated.

        The API's `since` parameter can omit posts. Reading whole pages also tolerates clock skew. `retry` makes
        the request for each page.
        """
        before: dict[str, str] = {}
        while True:
            page = await retry(partial(self.get, _PostList, "channels", channel, "posts", per_page=PAGE_SIZE, **before))
            posts = [page.posts[id] for id in page.order]
            for post in posts:
                yield post
            if len(posts) < PAGE_SIZE or posts[-1]["create_at"] < since * 1000:
                return
            # `before` compares times, so starting at the last post would skip others of the same millisecond.
            later = (post for post in reversed(posts) if post["create_at"] > posts[-1]["create_at"])
            before = {"before": next(later, posts[-1])["id"]}


def _classify_error(response: Response) -> Failure:
    """Classify by the error's id, because its message is localised."""
    if (error := response.parse(_AppError)) is None:
        return response.failure()
    failure = response.failure(f"{error.id}: {error.message}")
    if response.status == 501:  # The feature is disabled on the server, for example uploads.
        return replace(failure, kind="permission", not_posted=True)
    return replace(failure, kind=_KIND_BY_ERROR_ID.get(error.id, failure.kind))
