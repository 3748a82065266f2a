"""Prints the surface of whichever `jobs` Python finds. It needs no servers."""

import json

from compatibility.surface import commands, names, options

print(
    json.dumps({each.__name__.rpartition(".")[2]: dict(each.facts()) for each in (names, commands, options)})
)
