import io

import pytest


@pytest.fixture
def bars(monkeypatch):
    """Every bar that is opened. Its `events` are the sizes of its updates, and `"closed"`."""
    auto, opened = pytest.importorskip("tqdm.auto"), []

    class Recording(auto.tqdm):
        def __init__(self, **options):
            self.events = []
            super().__init__(**{"file": io.StringIO(), **options})
            opened.append(self)

        def update(self, n=1):
            self.events.append(n)
            super().update(n)

        def close(self):
            self.events.append("closed")
            super().close()

        @property
        def finished_at(self):
            """Its total, if it reached that and was then closed."""
            *updates, last = self.events or [None]
            return self.total if last == "closed" and sum(updates) == self.total else self.events

    monkeypatch.setattr(auto, "tqdm", Recording)
    return opened
