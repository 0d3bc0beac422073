"""Tests assert a notice's code, and of its text only the values that it names."""


def notices(owner):
    """Each code's text, of a table, a selection or a selection's JSON."""
    every = owner["notices"] if isinstance(owner, dict) else map(vars, owner.notices)
    found = {}
    for notice in every:
        found[notice["code"]] = f"{found.get(notice['code'], '')} {notice['text']}".strip()
    return found
