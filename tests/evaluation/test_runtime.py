import itertools
from types import SimpleNamespace

import torch

from cdssl_plugin.evaluation import runtime


def test_progress_is_logged_every_ten_seconds_without_a_terminal(monkeypatch):
    lines = []
    clock = itertools.count(step=4)
    monkeypatch.setattr(runtime, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(runtime.logger, "info", lines.append)
    assert list(runtime.track_progress("abcdef", 6, "Probe")) == list("abcdef")
    assert lines == ["Probe: 2 of 6", "Probe: 5 of 6"]


def test_only_small_operands_are_limited_to_one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with runtime.limit_threads(1000):
            assert torch.get_num_threads() == 1
        with runtime.limit_threads(2**30):
            assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)
