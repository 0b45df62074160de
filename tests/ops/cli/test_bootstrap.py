from sendledger import Messages
from sendledger.ops.cli.bootstrap import create_messages, require_config


async def test_worker_serves_webhooks_and_send_command_does_not(tmp_path):
    (path := tmp_path / "sendledger.toml").write_text(
        'webhooks = "127.0.0.1:0"\n[channels.qa]\ntype = "qa"\npublic_url = "https://bot.example"'
    )
    async with Messages.from_config(path) as worker, create_messages(require_config(path), ["qa:ada"]) as sender:
        assert worker.webhook_port not in (None, 8080)
        assert sender.webhook_port is None
