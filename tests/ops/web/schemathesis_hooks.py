"""Points most generated requests at a real channel and message, so that they get past the first validation."""

from itertools import count, cycle

import schemathesis

_request_numbers = count()
_keys = cycle(["sent", "failed", "held", "scheduled"])


@schemathesis.hook
def before_call(context, case, kwargs):
    if (request_number := next(_request_numbers)) % 4 == 0:
        return
    if isinstance(case.body, dict) and isinstance(case.body.get("to"), str):
        case.body["to"] = "qa:ann"
    if (key := (case.headers or {}).get("Idempotency-Key")) and len(key) < 100 and request_number % 4 > 1:
        case.headers["Idempotency-Key"] = f"key-{request_number}"
    if (case.path_parameters or {}).get("id"):
        case.path_parameters["id"] = next(_keys)
