import sys

import pytest

from megatrain.errors import UserError
from megatrain.io.user_code import import_function, import_object


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))


def test_a_file_is_run_once_until_it_changes(tmp_path):
    (tmp_path / "edited.py").write_text("ITEMS = [1]")
    assert import_object("edited.py:ITEMS", "task") is import_object(f"{tmp_path}/edited.py:ITEMS", "task")
    (tmp_path / "edited.py").write_text("ITEMS = [2]")
    assert import_object("edited.py:ITEMS", "task") == [2]


def test_a_module_in_the_working_folder_is_found(tmp_path):
    (tmp_path / "a_users_package").mkdir()
    (tmp_path / "a_users_package/inner.py").write_text("VALUE = 3")
    assert import_object("a_users_package.inner:VALUE", "task") == 3


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("numbers.py", "task: write 'numbers.py' as FILE.py:NAME"),
        ("numbers.py:VALUE", "task: numbers.py:VALUE is not a function"),
        ("exits.py:f", r"task: importing exits.py raised SystemExit\('3'\) at .*exits.py:1"),
    ],
)
def test_an_error_names_the_setting_and_the_cause(tmp_path, reference, message):
    (tmp_path / "numbers.py").write_text("VALUE = 3")
    (tmp_path / "exits.py").write_text("raise SystemExit(3)")
    with pytest.raises(UserError, match=message):
        import_function(reference, "task")
