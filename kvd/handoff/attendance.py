"""Which ranks of one engine have turned up."""

from kvd.protocol.spec import Seat


class Attendance:
    def __init__(self) -> None:
        self._seats: list[Seat] = []

    @property
    def complete(self) -> bool:
        return bool(self._seats) and sum(seat.stop - seat.start for seat in self._seats) == self._seats[0].of

    def admit(self, seat: Seat) -> bool:
        """False if the seat is taken, or the others are of an engine of another shape."""
        free = 0 <= seat.start < seat.stop <= seat.of and all(
            other.of == seat.of and (other.stop <= seat.start or seat.stop <= other.start)
            for other in self._seats
        )
        if free:
            self._seats.append(seat)
        return free
