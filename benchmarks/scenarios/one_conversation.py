"""The engine's own cost when no commit is shared: each message waits for the one before."""

from functools import partial

from ..baselines.queues import HUEY, PERSIST_QUEUE
from ..baselines.workflows import DBOS_IN_ORDER
from ..scenario import SUBJECT_NAME, Implementation, Ratio, Scenario
from ..subject import measure_no_op_sends

SCENARIO = Scenario(
    "one",
    "1 conversation, a no-op adapter, one send() a message",
    [
        Implementation(SUBJECT_NAME, partial(measure_no_op_sends, conversations=1), 2000),
        PERSIST_QUEUE,
        HUEY,
        DBOS_IN_ORDER,
    ],
    [Ratio([PERSIST_QUEUE.name, HUEY.name], at_least=0.7), Ratio([DBOS_IN_ORDER.name], at_least=4)],
)
