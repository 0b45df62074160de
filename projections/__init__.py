"""Read models, rebuildable from the log. All but the deferred ones are committed with their events."""

from ..store.projection import ReadModels
from .attachments import Attachments
from .block_index import BlockRangeIndex
from .job_queue import JobQueue
from .message_index import MessageIndex
from .open_questions import OpenQuestions
from .outcome_index import OutcomeIndex
from .receipt_index import ReceiptIndex
from .rollup import MessageFacts, Rollup
from .sender_identities import SenderIdentities
from .status_counts import StatusCounts
from .tags import Tags
from .text_index import IndexedTexts, TextDocuments

READ_MODELS = ReadModels(
    version=10,
    projections=(
        JobQueue(),
        MessageIndex(),
        ReceiptIndex(),
        Tags(),
        Attachments(),
        StatusCounts(),
        BlockRangeIndex(),
        OpenQuestions(),
        SenderIdentities(),
    ),
    obsolete_tables=frozenset({"sendledger_open_work", "sendledger_register", "sendledger_spans"}),
    deferred=(IndexedTexts(), TextDocuments(), OutcomeIndex(), MessageFacts(), Rollup()),
    message_positions=MessageIndex.table.c.position,
)
