"""What to say of a replica that has been given up on."""

from berth.errors import BerthError, InputError
from berth.fleet.seated import Seated
from berth.text import printable


def obituary(name: str, replica: Seated) -> str:
    assert replica.failure
    lead = f"{name} has given up on {replica.title}, which {replica.failure}"
    tail = [f"  {line}" for line in replica.failure.log_tail]
    return "\n".join([printable(lead) + " Its log ends:" * bool(tail), *tail])


def start_failure(name: str, replica: Seated) -> BerthError:
    if replica.failure and replica.failure.bad_input and replica.failure.log_tail:
        return InputError(replica.failure.log_tail[-1].removeprefix("berth: "))
    return BerthError(obituary(name, replica))
