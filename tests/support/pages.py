"""Small pages for the KV cache."""

from torchft.generation import cache


def small_pages(monkeypatch):
    """Make the pages so small that a test's short sequences take several."""
    monkeypatch.setattr(cache, "PAGE_SIZE", 4)
    monkeypatch.setattr(cache, "AHEAD", 8)
