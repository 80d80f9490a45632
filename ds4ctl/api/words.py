"""The words that the commands and the dashboard share. JSON keeps ds4's own words and the whole ids."""

from zlib import crc32

# ds4's reason `evict` would read as an eviction, and `cold` as a miss.
_STORED_WHEN = {
    "cold": "at the start",
    "continued": "on the way",
    "evict": "on leaving memory",
    "shutdown": "at shutdown",
}
_ADJECTIVES = """
    amber aqua azure blue bold brave brisk calm coral cosy crisp dusky eager early fair fast fond fresh gold
    grand green grey happy hazel ivory jade jolly keen kind lilac lucky merry mild misty neat noble olive
    pink plum proud quiet red rosy royal ruby rusty sandy shy silky snowy sunny swift tall teal tidy warm
    wild wise witty young
"""
_ANIMALS = """
    ant ape bat bear bee bison boar camel carp cat cod colt crab crane crow deer dove duck eagle eel elk emu
    finch fox frog gecko goat goose gull hare hawk hen heron horse ibis jay kiwi koala lamb lark lion llama
    lynx mole moose moth mouse mule newt otter owl panda puma raven robin seal swan tiger toad trout wolf
"""


def stored_when(reason: str | None) -> str:
    """When the server stored a checkpoint."""
    return _STORED_WHEN.get(reason or "", reason or "n/a")


def source_name(source: str) -> str:
    """Where a request's cached tokens came from."""
    return "memory" if source == "live" else source


def conversation_name(conversation: str) -> str:
    """Two short words that a person can follow from row to row. They depend on the id alone."""
    adjectives, animals = _ADJECTIVES.split(), _ANIMALS.split()
    first, second = divmod(crc32(conversation.encode(errors="replace")), len(animals))
    return f"{adjectives[first % len(adjectives)]}-{animals[second]}"
