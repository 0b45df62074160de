from sendledger import Failure
from sendledger.domain.options import ChannelOptions
from sendledger.domain.target import Target
from sendledger.replay.channel.chat_circuits import IDLE_SECONDS, MAX_CIRCUITS, ChatCircuits

TIMEOUT = Failure("transient", "no response")


def create_failing_chats(count):
    circuits = ChatCircuits(ChannelOptions(timeout=30), lambda: 0.0)
    for index in range(count):
        circuits.record_failure(Target("direct", str(index)), TIMEOUT, 0.0, is_retry=False)
    return circuits


def test_oldest_circuits_are_discarded_beyond_the_limit():
    circuits = create_failing_chats(MAX_CIRCUITS + 2)
    assert [circuits.get_circuit(chat, 0.0) is not None for chat in "012"] == [False, False, True]


def test_idle_circuit_is_discarded_unless_the_channel_is_paused():
    circuits, expiry = create_failing_chats(2), 30 + IDLE_SECONDS
    assert circuits.get_circuit("0", expiry) is not None
    assert circuits.get_circuit("0", expiry + 1) is None
    circuits.set_paused(True, 0.0)
    assert circuits.get_circuit("1", expiry + 1) is not None
