"""`sendledger channels`."""

from ...domain.errors import InvalidConfig
from . import output
from .options import AsJson, ConfigPath
lazy from ...adapters.registry import list_adapter_types, load_adapter

_RECOVERY_BY_GUARANTEE = {
    "exactly_once": "is resolved with the platform",
    "exactly_once_in_window": "is retried within the idempotency window, then held for `resolve`",
    "at_most_once": "is held for `resolve`",
}


def list_adapters(as_json: AsJson = False, config: ConfigPath = None) -> None:
    """List the installed adapters and their guarantees."""
    guarantees = {}
    for name in list_adapter_types():
        try:
            guarantees[name] = load_adapter(name).capabilities.guarantee
        except (ImportError, InvalidConfig) as error:
            output.print_stderr(f"{name} cannot be loaded: {error}")
    if as_json:
        output.print_json({"type": name, "guarantee": guarantee} for name, guarantee in guarantees.items())
    else:
        rows = [(name, guarantee, _RECOVERY_BY_GUARANTEE[guarantee]) for name, guarantee in guarantees.items()]
        output.print_table(("TYPE", "GUARANTEE", "AN INTERRUPTED SEND"), rows)
