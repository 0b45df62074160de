"""The test of `sendledger check --send` that `tests/adapters/conftest.py` adds to every contract class."""

from sendledger.ops.check.send_check import SendCheck
from sendledger.testkit.contract.context import OPTIONS, split_words

from .wait import wait_until


async def verify_send_check(harness):
    async with harness.platform():
        initial_count = len(await harness.shown())
        adapter = harness.adapter(**OPTIONS)
        capabilities, check, actual_chats = adapter.capabilities, SendCheck(adapter, f"chat:{harness.address}"), []
        delete = adapter.delete

        async def read_texts():
            return [" ".join(split_words(message.text)) for message in (await harness.shown())[initial_count:]]

        async def read_chat_and_delete(call, subject):
            actual_chats.append(await read_texts())
            await delete(call, subject)

        adapter.delete = read_chat_and_delete
        await check.run(lambda result: None)

        is_supported = {
            "send": True,
            "edit": capabilities.edit,
            "reconcile": capabilities.reconcile,
            "deduplicate": capabilities.idempotency_window,
            "delete": capabilities.delete,
        }
        expected_statuses = {step: "ok" if value else "unsupported" for step, value in is_supported.items()}
        assert {result.step: result.status for result in check.results} == expected_statuses, check.results
        suffixes = ["edited" if capabilities.edit else "send", *filter(is_supported.get, ("reconcile", "deduplicate"))]
        texts = [f"{check.label}: {suffix}" for suffix in suffixes]
        if capabilities.delete:
            assert actual_chats == [texts[index:] for index in range(len(texts))]
            texts = []

        async def has_expected_texts():
            return await read_texts() == texts

        await wait_until(has_expected_texts)
        assert [(message.text, message.confirmed) for message in check.list_remaining()] == [
            (text, True) for text in texts
        ]
        ids = [message.id for message in (await harness.shown())[initial_count:]]
        assert all(item.platform_id in (None, id) for item, id in zip(check.list_remaining(), ids, strict=True))
