"""A range of Study Date and Study Time that can be split for narrower queries."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, timedelta

_SECONDS_PER_DAY = 86400
_ONE_DAY = timedelta(days=1)
_MAX_QUERY_SPAN = timedelta(days=31)  # One query for several years would overload the PACS.


@dataclass(frozen=True)
class DateRange:
    """A range of dates, or a range of times within one date. Both ends are inclusive."""

    first_date: date
    last_date: date
    start_second: int = 0  # Seconds since midnight.
    end_second: int = _SECONDS_PER_DAY

    @property
    def has_time_range(self) -> bool:
        """Whether the range is only part of a day."""
        return (self.start_second, self.end_second) != (0, _SECONDS_PER_DAY)

    @property
    def study_date_key(self) -> str:
        """The value of the Study Date matching key."""
        if self.first_date == self.last_date:
            return f"{self.first_date:%Y%m%d}"
        return f"{self.first_date:%Y%m%d}-{self.last_date:%Y%m%d}"

    @property
    def study_time_key(self) -> str:
        """The value of the Study Time matching key, which is empty for whole days.

        A bound at midnight is left open, because a PACS that compares text sorts a Study Time of
        "00" before "000000".
        """
        if not self.has_time_range:
            return ""
        start = _format_time(self.start_second) if self.start_second > 0 else ""
        end = _format_time(self.end_second) if self.end_second < _SECONDS_PER_DAY else ""
        return f"{start}-{end}"

    def contains(self, study_date: date | None, second_of_day: int | None = None) -> bool:
        """Return True if `study_date` is in range, and `second_of_day` is in range or None."""
        if study_date is None or not self.first_date <= study_date <= self.last_date:
            return False
        return second_of_day is None or self.start_second <= second_of_day <= self.end_second

    def split_in_half(self) -> tuple[DateRange, DateRange] | None:
        """Split by date, or a single day by time. Return None for a range of one second.

        The halves of a day share their boundary, so that no fraction of a second lies between them.
        """
        if self.first_date < self.last_date:
            day_count = (self.last_date - self.first_date).days
            middle_date = self.first_date + timedelta(days=day_count // 2)
            first_half = DateRange(self.first_date, middle_date)
            return first_half, DateRange(middle_date + _ONE_DAY, self.last_date)
        if self.end_second - self.start_second > 1:
            middle = (self.start_second + self.end_second) // 2
            return replace(self, end_second=middle), replace(self, start_second=middle)
        return None

    def iter_months(self, today: date) -> Iterator[DateRange]:
        """Yield consecutive ranges of up to 31 days.

        The last range can be longer, because it also includes the dates after `today`.
        """
        first_date = self.first_date
        while min(self.last_date, today) - first_date >= _MAX_QUERY_SPAN:
            yield DateRange(first_date, first_date + _MAX_QUERY_SPAN - _ONE_DAY)
            first_date += _MAX_QUERY_SPAN
        yield DateRange(first_date, self.last_date)

    def __str__(self) -> str:
        if self.has_time_range:
            start = _format_time(self.start_second, separator=":")
            end = _format_time(self.end_second, separator=":")
            return f"{self.first_date}, {start} to {end}"
        if self.first_date == self.last_date:
            return str(self.first_date)
        return f"{self.first_date} to {self.last_date}"


def _format_time(second_of_day: int, separator: str = "") -> str:
    total_minutes, seconds = divmod(second_of_day, 60)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours:02}{separator}{minutes:02}{separator}{seconds:02}"
