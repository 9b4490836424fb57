import pytest

from megatrain.data import older
from megatrain.data.stream import layout


@pytest.fixture
def small_windows(monkeypatch):
    """Makes a few kilobytes behave like gigabytes: many units, groups, windows and teams."""
    monkeypatch.setattr(layout, "WINDOW_BYTES", 4096)
    monkeypatch.setattr(layout, "UNSHUFFLED_WINDOW_BYTES", 700)
    monkeypatch.setattr(layout, "UNIT_BYTES", 200)
    monkeypatch.setattr(older, "UNITS_PER_TEAM", 2)
