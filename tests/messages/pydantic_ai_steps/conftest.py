from tests.messages.streams.conftest import disable_telemetry, provider, start  # noqa: F401
