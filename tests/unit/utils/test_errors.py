import pickle

from berth.errors import BerthError, InputError


def test_an_error_keeps_its_code_and_status_between_processes():
    error = pickle.loads(pickle.dumps(InputError("No such model.", code="model_not_found")))
    assert (str(error), error.code, error.exit_status) == ("No such model.", "model_not_found", 2)


def test_the_code_is_optional_and_a_subclass_may_supply_it():
    class BusyError(BerthError):
        code = "busy"

    assert (BerthError("Failed.").code, BusyError("Busy.").code) == (None, "busy")
