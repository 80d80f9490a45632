"""Text from outside, such as logs and paths: decoding it, and making it safe to print."""

import codecs
import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Control characters other than tab and newline, bidirectional overrides, and undecodable bytes of a path.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# People leave a password's @, / and spaces unescaped. A quote that ends a string of JSON ends the search.
_IN_A_WORD = r"""(?:[^\s"]|"(?![\s,:}\]]))"""
_PASSWORD = re.compile(
    rf"""(?xi)
    (?<=://) (?: [^\s/:"\[]{{0,256}} : (?!\d{{1,5}}/) {_IN_A_WORD}{{0,4096}} (?=@)  # A user and a password.
               | [^\s/:"\[]{{1,256}} : [^\s\d/] [^\n/"@]{{1,64}} (?=@) )           # The same, with spaces.
    | (?: (?<=http://) | (?<=https://) ) [^\s/"]{{1,4096}} (?=@)                # A token in the user's place.
    | (?<![^\s"'`=(]) [\w.%-]{{1,64}} : [^\s/"]{{1,256}} (?=@[\w\[])              # An address with no scheme.
    """
)
_IN_A_QUERY = re.compile(r"""(?i)([?&](?:\w{0,16}_)?(?:password|token|key)=)[^\s&"'\\]+""")


def without_passwords(text: str) -> str:
    """Hides the credentials in each URL. JSON and TOML stay valid."""
    if "@" in text:
        text = _PASSWORD.sub("***", text)
    return _IN_A_QUERY.sub(r"\1***", text) if "?" in text else text


def encoding_of(data: bytes) -> str:
    """The codec that a byte order mark names, which drops the mark as it decodes. With no mark, UTF-8."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def plain(text: str) -> str:
    """Safe to print: colour codes are dropped, other control characters replaced, and passwords hidden."""
    return without_passwords(_UNSAFE.sub("\ufffd", without_colour(text)))


def one_line(text: str) -> str:
    return plain(text).replace("\n", " ").replace("\t", " ")
