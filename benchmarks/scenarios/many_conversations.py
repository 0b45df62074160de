"""The engine's own cost when many conversations share each commit."""

from functools import partial

from ..baselines.queues import HUEY, PERSIST_QUEUE
from ..baselines.workflows import DBOS_IN_ORDER, DBOS_THREADED
from ..scenario import SUBJECT_NAME, Implementation, Ratio, Scenario
from ..subject import measure_no_op_sends

SCENARIO = Scenario(
    "many",
    "500 conversations, a no-op adapter, one send() a message",
    [
        Implementation(SUBJECT_NAME, partial(measure_no_op_sends, conversations=500), 20_000),
        PERSIST_QUEUE,
        HUEY,
        DBOS_IN_ORDER,
        DBOS_THREADED,
    ],
    [Ratio([PERSIST_QUEUE.name, HUEY.name], at_least=4), Ratio([DBOS_IN_ORDER.name, DBOS_THREADED.name], at_least=25)],
)
