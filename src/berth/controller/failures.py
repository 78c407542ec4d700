"""What to say of a replica that has been given up on."""

from berth.controller.handle import ReplicaHandle
from berth.errors import BerthError, InputError
from berth.utils.text import sanitize_line


def format_failure(name: str, replica: ReplicaHandle) -> str:
    assert replica.failure
    lead = f"{name} has given up on {replica.title}, which {replica.failure}"
    tail = [f"  {line}" for line in replica.failure.log_tail]
    return "\n".join([sanitize_line(lead) + " Its log ends:" * bool(tail), *tail])


def startup_error(name: str, replica: ReplicaHandle) -> BerthError:
    if replica.failure and replica.failure.bad_input and replica.failure.log_tail:
        return InputError(replica.failure.log_tail[-1].removeprefix("berth: "))
    return BerthError(format_failure(name, replica))
