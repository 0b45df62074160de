from typing import Unpack, assert_type

from sendledger.adapters import Adapter, AdapterOptions, Call, Capabilities, LiveMode, PlatformIds, ReceiptPart
from sendledger.adapters.callback import Callback
from sendledger.adapters.imessage import IMessage
from sendledger.adapters.qa import QA
from sendledger.adapters.telegram import Telegram


class InheritedConstructor(Adapter):
    capabilities = Capabilities(text_limit=500)

    async def send(self, call: Call) -> ReceiptPart:
        return ReceiptPart()


class OwnConstructor(InheritedConstructor):
    def __init__(self, token: str, **options: Unpack[AdapterOptions]) -> None:
        options.setdefault("live", "off")
        options.setdefault("dispatch", "parallel")  # type: ignore[typeddict-item]
        super().__init__(secrets=[token], **options)


async def deliver(call: Call) -> PlatformIds:
    return None


def check_shared_options(user_ids: list[int], options: AdapterOptions) -> None:
    adapter = Telegram("1:a", live="block", timeout=5, on_unknown={"default": "hold", "system": "resend"})
    assert_type(adapter.options.live, LiveMode)
    Telegram("1:a", allow_users=user_ids, allow_chats={"lobby", 7}, silent_fallback=("Done.",))
    Telegram("1:a", **options)
    Telegram("1:a", timeuot=5)  # type: ignore[call-arg]
    Telegram("1:a", timeout="5")  # type: ignore[arg-type]
    Telegram("1:a", live="partail")  # type: ignore[arg-type]
    Telegram("1:a", allow_users="123")  # type: ignore[arg-type]
    Telegram("1:a", on_unknown={"system": "retry"})  # type: ignore[dict-item]
    Callback(deliver, on_unknown="resend")
    Callback(deliver, on_unknown="retry")  # type: ignore[arg-type]


def check_adapter_specific_options() -> None:
    IMessage(service="sms")
    IMessage(service="rcs")  # type: ignore[arg-type]
    QA(text_limit=10, reconcile=False, dispatch="collect")
    QA(text_unit="bytes")  # type: ignore[arg-type]
    Telegram("1:a", text_limit=10)  # type: ignore[call-arg]


def check_custom_adapters() -> None:
    InheritedConstructor(dispatch="collect")
    InheritedConstructor(dispach="collect")  # type: ignore[call-arg]
    OwnConstructor("token", ack="manual")
    OwnConstructor("token", max_attempt=3)  # type: ignore[call-arg]
    OwnConstructor("token", max_attempts=2.5)  # type: ignore[arg-type]
    OwnConstructor("token", ack="never")  # type: ignore[arg-type]
