"""Log stamps are local time with no year, and pastes often drop the date too."""

import time

_DAY = 86400


class StampClock:
    def __init__(self, reference: float, started: bool = False) -> None:
        """`reference` is when the log was last written, or if `started`, the time of the line before."""
        self.now = reference
        self._started = started
        self._minute: tuple[str | None, str] | None = None
        self._minute_start = 0.0

    @property
    def format(self) -> str:
        """A `strftime` format that shows as much of a stamp as the log itself gave."""
        if self._minute is None:
            return ""
        return "%m%d %H:%M:%S " if self._minute[0] else "%H:%M:%S "

    def read(self, date: str | None, clock: str) -> float:
        """Move to the stamp `MMDD` (or None) and `HH:MM:SS`, and return it as Unix time."""
        minute = (date, clock[:5])
        if minute != self._minute:
            self._minute = minute
            self._minute_start = self._start_of_minute(date, int(clock[:2]), int(clock[3:5]))
            self._started = True
        self.now = self._minute_start + int(clock[6:8])
        return self.now

    def _start_of_minute(self, date: str | None, hour: int, minute: int) -> float:
        year, month, day = time.localtime(self.now)[:3]

        def at(year: int, month: int, day: int) -> float:
            return time.mktime((year, month, day, hour, minute, 0, 0, 0, -1))

        if date is None:
            today = at(year, month, day)
            return at(year, month, day + 1) if self._started and today < self.now - _DAY / 2 else today
        month, day = int(date[:2]), int(date[2:])
        stamp = at(year, month, day)
        if not self._started:
            # The day of slack allows for a log that was written in another time zone.
            return stamp if stamp <= self.now + _DAY else at(year - 1, month, day)
        if stamp < self.now - 180 * _DAY:
            return at(year + 1, month, day)
        return at(year - 1, month, day) if stamp > self.now + 330 * _DAY else stamp
