import pytest

from megatrain.errors import UserError
from megatrain.io import storage


@pytest.mark.parametrize(
    ("error", "retries", "raised", "waits_s"),
    [
        (ConnectionError(), None, UserError, [0.25, 1, 2, 4, 8, 15, 30, 60]),
        (ConnectionError(), 2, UserError, [0.25, 1]),
        (ConnectionError(), 0, UserError, []),
        (PermissionError(), None, UserError, []),
        (KeyboardInterrupt(), None, KeyboardInterrupt, []),
    ],
)
def test_only_a_failure_that_may_pass_is_tried_again(monkeypatch, error, retries, raised, waits_s):
    def fail():
        raise error

    monkeypatch.setattr("time.sleep", (slept := []).append)
    with pytest.raises(raised):
        storage.with_retries(fail, "the file", retries)
    assert slept == waits_s


def test_a_storage_error_shows_no_signature():
    with pytest.raises(UserError) as caught, storage.storage_errors("save"):
        raise OSError("refused: https://store.example/a?signature=secret")
    assert str(caught.value) == "can't save: OSError: refused: https://store.example/a?signature=REDACTED"
