"""Documented size limits."""

MIB = 1 << 20

MAX_TEXT_BYTES = MIB
MAX_ATTACHMENT_BYTES = 50 * MIB
MAX_WEBHOOK_BYTES = 4 * MIB
MAX_NAME_LENGTH = 512
"""The maximum number of characters in a key, a tag or a target."""
MAX_STEP_RESULT_BYTES = MIB
MAX_STEPS = 1000
"""For one inbound event."""
