"""One palette for dark terminals and one for light."""

from collections.abc import Mapping

from textual.theme import Theme

DARK = Theme(
    name="ds4ctl-dark",
    dark=True,
    background="#12161d",
    surface="#12161d",
    panel="#202734",
    foreground="#dde3ec",
    primary="#6cb2f5",
    accent="#6cb2f5",
    success="#6fd08c",
    warning="#e9bd5b",
    error="#ff8080",
    variables={"muted": "#8f9bad", "frame": "#3b4659"},
)
LIGHT = Theme(
    name="ds4ctl-light",
    dark=False,
    background="#fcfcfa",
    surface="#fcfcfa",
    panel="#e6eaf0",
    foreground="#1d2530",
    primary="#1560b8",
    accent="#1560b8",
    success="#17753a",
    warning="#8f5c00",
    error="#bd2130",
    variables={"muted": "#5a6675", "frame": "#b3bcc9"},
)


def theme_for(environ: Mapping[str, str]) -> Theme:
    """Many terminals give their background's colour number last in COLORFGBG; 7 and 15 are the whites."""
    return LIGHT if environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15") else DARK
