"""A surface is a set of facts, each a name with a line of text. Later releases may only add to it."""

from compatibility.surface.signatures import is_signature, takes_every_call


def breaks(recorded, today):
    """A sentence for each recorded fact that no longer holds."""
    return [
        f"{name} was `{old}`, and is " + (f"`{today[name]}`" if name in today else "gone")
        for name, old in recorded.items()
        if name not in today or not _holds(old, today[name])
    ]


def _holds(old, new):
    if is_signature(old) and is_signature(new):
        return takes_every_call(new, old)
    if old.startswith("needs:"):  # A command may come to need less, but never more.
        return set(new.split()) <= set(old.split())
    return new == old
