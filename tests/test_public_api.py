import public_api


def test_what_was_public_still_is():
    assert sorted(public_api.pinned() - public_api.current()) == []


def test_what_is_public_is_pinned():
    new = sorted(public_api.current() - public_api.pinned())
    assert new == [], "if these are meant to be public, run: python tests/public_api.py"
