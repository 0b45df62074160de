"""The chats, and the Bot API methods that change their messages."""

import re
import time
from functools import partial

from . import content
from .chat import Chat, IdSequence
from .fields import ApiError, File, create_bad_request, read_integer, read_json_field
from .threads import build_origin, build_thread_fields

MIB = 1 << 20
MEDIA = {
    "photo": {"width": 1, "height": 1},
    "video": {"width": 1, "height": 1, "duration": 1},
    "animation": {"width": 1, "height": 1, "duration": 1},
    "audio": {"duration": 1},
    "voice": {"duration": 1},
    "document": {},
}
FORWARDED_FIELDS = {*MEDIA, "text", "entities", "caption", "caption_entities", "poll", "sticker", "dice", "location"}
ACTIONS = {"typing", "choose_sticker", "find_location", "upload_photo", "upload_document"} | {
    f"{verb}_{media_type}" for verb in ("record", "upload") for media_type in ("video", "voice", "video_note")
}
REACTIONS = {"❤", "👍", "👎", "🔥", "👀", "✍"}
"""Some of Telegram's fixed set."""
_BOT_FLAGS = """can_join_groups can_read_all_group_messages supports_guest_queries supports_inline_queries
    needs_inline_query_location can_connect_to_business has_main_web_app has_topics_enabled can_manage_bots
    allows_users_to_create_topics has_topic_sidebar supports_join_request_queries"""
"""Only `getMe` returns these."""


class Chats:
    def __init__(self, me):
        self.me = me
        self.by_id = {}
        self.shared_sequence = IdSequence()
        """Private chats and basic groups share it. Each supergroup or channel has its own."""
        self.names = {}
        self.files = {}
        self.commands = []
        self.business_owners = {}
        """The user id of each business connection's account."""
        self.on_post = None
        self.web = {}
        """The content of each URL that Telegram can fetch. The fake server makes no real request."""
        self.methods = {
            "getme": lambda fields: me | dict.fromkeys(_BOT_FLAGS.split(), False),
            "getchat": lambda fields: self._resolve_chat(fields, is_write=False).info,
            "getbusinessconnection": self.get_business_connection,
            "sendmessage": self.send_message,
            "sendrichmessage": self.send_rich_message,
            "sendmediagroup": self.send_album,
            "setmessagereaction": self.set_reaction,
            "deleteephemeralmessage": self.delete_ephemeral,
            "getmycommands": lambda fields: self.commands,
            "setmycommands": self.set_commands,
            "sendpoll": self.send_poll,
            "sendsticker": self.send_sticker,
            "senddice": self.send_dice,
            "sendlocation": self.send_location,
            "forwardmessage": self.forward,
            **{f"send{kind}": partial(self.send_media, kind) for kind in MEDIA},
            "editmessagetext": partial(self.edit, "text"),
            "editmessagecaption": partial(self.edit, "caption"),
            "editmessagereplymarkup": partial(self.edit, None),
            "editmessagelivelocation": self.edit_live_location,
            "deletemessage": self.delete,
            "sendchataction": self.send_action,
            "sendmessagedraft": self.send_draft,
            "getfile": self.get_file,
        }

    def get(self, chat_id):
        chat_id = int(self.names.get(chat_id, chat_id))
        if chat_id not in self.by_id:
            group_info = {"type": "supergroup" if str(chat_id).startswith("-100") else "group", "title": "Room"}
            info = {"type": "private", "first_name": "User"} if chat_id > 0 else group_info
            sequence = IdSequence() if info["type"] == "supergroup" else self.shared_sequence
            self.by_id[chat_id] = Chat({"id": chat_id, **info}, sequence)
        return self.by_id[chat_id]

    def store(self, file):
        file_id = f"file{len(self.files) + 1}"
        self.files[file_id] = file
        return self._describe_file(file_id)

    def send_message(self, fields):
        return self._post(self._resolve_chat(fields), fields, content.parse_text(fields, "text", required=True))

    def send_poll(self, fields):
        chat = self._resolve_chat(fields)
        poll_id = f"{chat.info['id']}{chat.sequence.next_id}"
        return self._post(chat, fields, {"poll": content.parse_poll(fields, poll_id)})

    def send_sticker(self, fields):
        chat, file = self._resolve_chat(fields), self._resolve_file("sticker", fields)
        properties = {"type": "regular", "width": 512, "height": 512, "is_animated": False, "is_video": False}
        return self._post(chat, fields, {"sticker": self.store(file) | properties})

    def send_dice(self, fields):
        return self._post(
            self._resolve_chat(fields), fields, {"dice": {"emoji": fields.get("emoji", "🎲"), "value": 1}}
        )

    def send_location(self, fields):
        location = content.parse_location(fields)
        if not content.is_valid_location(location):
            raise create_bad_request("invalid location specified")
        return self._post(self._resolve_chat(fields), fields, {"location": location})

    def forward(self, fields):
        source_chat = self._resolve_chat({"chat_id": fields.get("from_chat_id")}, is_write=False)
        source = source_chat.messages.get(read_integer(fields, "message_id"))
        if source is None:
            raise create_bad_request("message to forward not found")
        body = {name: value for name, value in source.items() if name in FORWARDED_FIELDS}
        return self._post(self._resolve_chat(fields), fields, body | {"forward_origin": build_origin(source)})

    def get_business_connection(self, fields):
        if (user_id := self.business_owners.get(id := fields.get("business_connection_id"))) is None:
            raise create_bad_request("business connection not found")
        return {"id": id, "user": {"id": user_id}, "user_chat_id": user_id, "date": 1, "is_enabled": True}

    def send_rich_message(self, fields):
        return self._post(self._resolve_chat(fields), fields, content.parse_rich_message(fields))

    def send_album(self, fields):
        """It posts every item or none, and ignores a keyboard and the fields of an ephemeral message."""
        chat, items = self._resolve_chat(fields), read_json_field(fields, "media", list) or []
        if not 2 <= len(items) <= 10 or any(item["type"] in ("animation", "voice") for item in items):
            raise create_bad_request("can't use the media of the specified type in the album")
        uploads = {name: value for name, value in fields.items() if isinstance(value, File)}
        bodies = [self._parse_media(item["type"], uploads | item | {item["type"]: item["media"]}) for item in items]
        fields = {name: fields[name] for name in fields.keys() - {"reply_markup", "ephemeral_message_parameters"}}
        album = {"media_group_id": f"{chat.info['id']}{chat.sequence.next_id}"}
        return [self._post(chat, fields, body | album) for body in bodies]

    def send_media(self, kind, fields):
        chat = self._resolve_chat(fields)
        message = self._post(chat, fields, self._parse_media(kind, fields))
        return message | {"message_id": 0} if kind == "video" and chat.postpones_video else message

    def set_reaction(self, fields):
        chat, message_id = self._resolve_chat(fields, is_write=False), read_integer(fields, "message_id")
        emoji = [item.get("emoji") for item in read_json_field(fields, "reaction", list) or ()]
        if message_id not in chat.messages:
            raise create_bad_request("message to react not found")
        if len(emoji) > 1 or not REACTIONS.issuperset(emoji):
            raise create_bad_request("REACTIONS_TOO_MANY" if len(emoji) > 1 else "REACTION_INVALID")
        chat.reactions[message_id] = emoji
        return True

    def set_commands(self, fields):
        commands = read_json_field(fields, "commands", list)
        for item in commands:
            if not (re.fullmatch(r"[a-z0-9_]{1,32}", item["command"]) and 1 <= len(item["description"]) <= 256):
                raise create_bad_request("BOT_COMMAND_INVALID")
        self.commands = commands
        return True

    def delete_ephemeral(self, fields):
        if not read_integer(fields, "receiver_user_id"):
            raise create_bad_request("invalid receiver_user_id specified")
        self._resolve_chat(fields).ephemeral_messages.pop(read_integer(fields, "ephemeral_message_id"), None)
        return True

    def _parse_media(self, kind, fields):
        file = self._resolve_file(kind, fields)
        if not file.content:
            raise create_bad_request("file must be non-empty")
        if len(file.content) > 50 * MIB:
            raise ApiError(413, "Request Entity Too Large")
        if kind == "photo" and len(file.content) > 10 * MIB:
            raise create_bad_request(f"file of size {len(file.content)} bytes is too big for a photo")
        if kind == "photo" and not file.content.startswith((b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF")):
            raise create_bad_request("IMAGE_PROCESS_FAILED")
        name_fields = {} if kind in ("photo", "voice") else {"file_name": file.name}
        media = self.store(file) | MEDIA[kind] | name_fields
        return {kind: [media] if kind == "photo" else media, **content.parse_text(fields, "caption")}

    def edit(self, name, fields):
        message = self._resolve_editable_message(self._resolve_chat(fields), fields, only_reply_markup=not name)
        if name and not message.keys() & ({"text", "rich_message"} if name == "text" else MEDIA.keys()):
            raise create_bad_request(f"there is no {name} in the message to edit")
        new_fields = content.parse_keyboard(fields, inline_only=True)
        replaced = ["reply_markup"]
        if name == "text" and "rich_message" in fields:
            new_fields |= content.parse_rich_message(fields)
        elif name:
            new_fields |= content.parse_text(fields, name, required=name == "text", too_long="MESSAGE_TOO_LONG")
        if name:
            replaced += [name, "rich_message", "entities", "caption_entities"]
        return _replace_fields(message, replaced, new_fields)

    def edit_live_location(self, fields):
        """Follows the order of checks in `MessagesManager::edit_message_live_location` in TDLib."""
        location = content.parse_location(fields)
        message = self._resolve_editable_message(self._resolve_chat(fields, is_write=False), fields)
        if "location" not in message:
            raise create_bad_request("there is no live location in the message to edit")
        if not content.is_valid_location(location):
            raise create_bad_request("invalid live location specified")
        new_fields = {"location": message["location"] | location, **content.parse_keyboard(fields, inline_only=True)}
        return _replace_fields(message, ["location", "reply_markup"], new_fields)

    def delete(self, fields):
        chat, message_id = self._resolve_chat(fields), read_integer(fields, "message_id")
        if message_id not in chat.messages:
            raise create_bad_request("message to delete not found")
        if time.time() - chat.messages[message_id]["date"] > 48 * 3600:
            raise create_bad_request("message can't be deleted for everyone")
        del chat.messages[message_id]
        return True

    def send_action(self, fields):
        self._resolve_chat(fields)
        if fields.get("action") not in ACTIONS:
            raise create_bad_request("wrong parameter action in request")
        return True

    def send_draft(self, fields):
        chat = self._resolve_chat(fields)
        if chat.info["type"] != "private":
            raise create_bad_request("TEXTDRAFT_PEER_INVALID")
        if not read_integer(fields, "draft_id"):
            raise create_bad_request("RANDOM_ID_INVALID")
        chat.drafts[read_integer(fields, "draft_id")] = content.parse_text(fields, "text").get("text", "")
        return True

    def get_file(self, fields):
        file_id = fields.get("file_id")
        if file_id not in self.files:
            raise create_bad_request("invalid file_id")
        if len(self.files[file_id].content) > 20 * MIB:
            raise create_bad_request("file is too big")
        return self._describe_file(file_id) | {"file_path": f"files/{file_id}"}

    def _describe_file(self, file_id):
        return {"file_id": file_id, "file_unique_id": f"u{file_id}", "file_size": len(self.files[file_id].content)}

    def _resolve_file(self, kind, fields):
        source = fields.get(kind)
        if isinstance(source, str) and source.startswith("attach://"):
            source = fields.get(source.removeprefix("attach://"))
        if isinstance(source, File):
            return source
        if not source:
            raise create_bad_request(f"there is no {kind} in the request")
        if source in self.files:
            return self.files[source]
        if source not in self.web:
            raise create_bad_request("failed to get HTTP URL content" if "://" in source else "wrong file identifier")
        if len(self.web[source]) > (5 if kind == "photo" else 20) * MIB:
            raise create_bad_request("wrong file identifier/HTTP URL specified")
        return File(source.rpartition("/")[2], self.web[source])

    def _resolve_chat(self, fields, *, is_write=True):
        """Without `is_write`, a user's block and a group's upgrade are not errors."""
        if not fields.get("chat_id"):
            raise create_bad_request("chat_id is empty")
        try:
            chat = self.get(str(fields["chat_id"]).lower())
        except ValueError:
            raise create_bad_request("chat not found") from None
        if chat.missing:
            raise create_bad_request("chat not found")
        is_private = chat.type == "private"
        if chat.blocked and (is_write or not is_private):
            raise ApiError(403, f"Forbidden: bot was {'blocked by the user' if is_private else 'kicked from the chat'}")
        if chat.migrated_to and is_write:
            raise create_bad_request(
                "group chat was upgraded to a supergroup chat", migrate_to_chat_id=chat.migrated_to
            )
        return chat

    def _resolve_editable_message(self, chat, fields, *, only_reply_markup=False):
        message = chat.messages.get(read_integer(fields, "message_id"))
        if message is None:
            raise create_bad_request("message to edit not found")
        if not chat.can_edit(message, self.me, only_reply_markup=only_reply_markup):
            raise create_bad_request("message can't be edited")
        return message

    def _post(self, chat, fields, body):
        body |= build_thread_fields(chat, fields) | content.parse_keyboard(fields)
        if restriction := read_json_field(fields, "ephemeral_message_parameters"):
            ephemeral_id = chat.sequence.allocate_id()  # This orders it among the other messages.
            body |= {"message_id": 0, "ephemeral_message_id": ephemeral_id, "chat": chat.info, "from": self.me}
            chat.ephemeral_messages[ephemeral_id] = body | {"receiver_user": {"id": restriction["receiver_user_id"]}}
            return chat.ephemeral_messages[ephemeral_id]
        chat.drafts.clear()
        message = chat.add(self.me, body)
        chat.own_ids.add(message["message_id"])
        if (markup := read_json_field(fields, "reply_markup")) and "inline_keyboard" not in markup:
            chat.reply_keyboard_ids.add(message["message_id"])
        if self.on_post:
            self.on_post(message)
        return message


def _replace_fields(message, replaced_names, new_fields):
    if new_fields == {name: message[name] for name in replaced_names if name in message}:
        raise create_bad_request("message is not modified: specified new message content and reply markup are the same")
    for name in replaced_names:
        message.pop(name, None)
    message.update(new_fields, edit_date=int(time.time()))
    return message
