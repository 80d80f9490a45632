"""Values that differ from one request to the next: dates, times and ids."""

import re

_MONTH = (
    r"(?:jan(?:uary|uar|vier)?|feb(?:ruary|ruar|rero|braio)?|mar(?:ch|zo|s)?|apr(?:il|ile)?|ma[yi]o?"
    r"|jun(?:e|i|io)?|jul(?:y|i|io)?|aug(?:ust)?|sep(?:t|tember|tembre|tiembre)?|o[ck]t(?:ober|obre|ubre)?"
    r"|nov(?:ember|embre|iembre)?|de[cz](?:ember)?|enero|gennaio|février|märz|abril|avril|maggio|juin"
    r"|giugno|juillet|luglio|agosto|août|settembre|ottobre|dici?embre|décembre)\b\.?"
)
_WEEKDAY = r"(?:mon|tues|wednes|thurs|fri|satur|sun)day"
_SHORT_WEEKDAY = r"(?:mon|tues?|wed|thu(?:rs?)?|fri|sat|sun)\.?"
_DAY = r"(?:[12]\d|3[01]|0?[1-9])"
_ORDINAL = rf"{_DAY}(?:st|nd|rd|th|er|\.)?"
_YEAR = r"(?:19|20)\d\d"
_ZONE = r"(?: ?(?:z|(?:utc|gmt)?[+-]\d\d:?\d\d|utc|gmt)\b)?"
_CLOCK = rf"[012]?\d:[0-5]\d(?::[0-6]\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\b\.?)?{_ZONE}"
_DATES = (
    rf"{_YEAR}[-/._]{_DAY}[-/._]{_DAY}(?:[t_]\d\d(?:[-:.]?\d\d){{1,2}}(?:[.,]\d+)?{_ZONE})?",
    rf"{_DAY}[-/.]{_DAY}[-/.]{_YEAR}",
    rf"{_DAY}/{_DAY}/\d\d",
    rf"{_YEAR}(?:0[1-9]|1[0-2])[0-3]\d(?:[t_-]?[012]\d[0-5]\d(?:\d\d)?z?)?",
    rf"{_YEAR}-(?:w[0-5]\d|0[1-9]|1[0-2])",
    rf"{_YEAR}[ -]{_MONTH}[ -]{_DAY}",
    rf"{_ORDINAL}(?: of | de |[ /-]){_MONTH}(?:(?:,? | de |[/-]){_YEAR})?",
    rf"{_MONTH},? {_YEAR}",
    rf"{_MONTH} +{_ORDINAL}(?:,? (?:{_CLOCK} (?:[a-z]{{3,4}} )?)?{_YEAR})?",
)
_TIMES = (
    rf"(?:(?:{_WEEKDAY}|{_SHORT_WEEKDAY}),? +(?:the )?)?(?:{'|'.join(_DATES)})",
    _CLOCK,
    r"1?\d ?[ap]\.?m",
    r"[012]?\dh[0-5]\d",
    _WEEKDAY,
    r"(?:1[5-9]|2[01])\d{8}(?:\.\d+|(?:\d{3}){0,3})",
)
_EAST_ASIAN = (
    r"(?:\d{1,4} ?[年月日号时時点分秒년월일시분초] ?){2,}|(?:星期|周)[一二三四五六日天]|[月火水木金土日]曜日"
)
_TIME_LABEL = r"(?:time|timestamp|date|datetime|today|clock|year)(?: is|[\"']? ?[:=])[ \"']*"
_TIME = re.compile(
    rf"(?<![a-z\d])(?<!\d\.)(?:{'|'.join(_TIMES)})(?![a-z\d])|{_EAST_ASIAN}", re.IGNORECASE | re.ASCII
)
_LABELLED_TIME = re.compile(rf"(?<![a-z]){_TIME_LABEL}(\d[\d:./-]*)", re.IGNORECASE | re.ASCII)
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# Letters and digits that alternate, as no word or version does.
_RANDOM = re.compile(
    r"(?<![a-z\d])(?:(?=[a-f]*\d)(?=\d*[a-f])[a-f\d]{7,}|(?=[a-z\d]{8})[a-z]*(?:\d+[a-z]+){2,}\d*)(?![a-z\d])",
    re.IGNORECASE | re.ASCII,
)
_LABELLED_ID = re.compile(
    r"(?:(?<![a-z])(?:p?id|[ug]uid|nonce|seed|session|request|trace|run|hash|cch)|(?-i:Id))"
    r"[\"']?(?: ?[:=#]|[_-]| )[ \"']*((?=[a-z_-]*\d)[\w-]+)",
    re.IGNORECASE | re.ASCII,
)
# A UUID comes first, because some of its digits may look like a date.
_KINDS = (
    ("volatile-id", _UUID),
    ("timestamp", _TIME),
    ("timestamp", _LABELLED_TIME),
    ("volatile-id", _RANDOM),
    ("volatile-id", _LABELLED_ID),
)
_REACH = 160


def volatile_at(a: bytes, b: bytes, offset: int) -> str | None:
    """`timestamp` or `volatile-id`, if both texts have such a value where they first differ."""
    start = max(offset - _REACH, 0)
    at = len(a[start:offset].decode(errors="ignore"))
    sides = [text[start : offset + _REACH].decode(errors="ignore") for text in (a, b)]
    values = [_values_at(side, at) for side in sides]
    for kind in values[0]:
        if values[1].get(kind, values[0][kind]) != values[0][kind]:
            return kind
    # A text that stops inside the value cannot show its shape, so the other text decides.
    for cut, found in ((a, values[1]), (b, values[0])):
        for kind, value in found.items():
            rest = cut[offset:]
            if len(rest) < len(value) and rest[:1].isdigit() and b"<" not in rest:
                return kind
    return None


def _values_at(text: str, at: int) -> dict[str, str]:
    """The volatile values at this position, by kind, with the likelier kind first."""
    values: dict[str, str] = {}
    for kind, pattern in _KINDS:
        for match in pattern.finditer(text):
            group = match.lastindex or 0
            if match.start(group) <= at <= match.end(group):
                values.setdefault(kind, match[group])
    return values


def masked(text: str) -> str:
    """The text with every volatile value replaced by the same sign."""
    for _, pattern in _KINDS:
        text = pattern.sub("#", text)
    return text
