"""An environment for agent.toml: a harbour office, where finding a captain takes two dependent calls."""

import re


class HarbourOffice:
    """Knows one record's captain, ship and berth. The berth can be looked up only by the ship's name."""

    def reset(self, captain: str, ship: str, berth: int, **other_columns: object) -> None:
        self._captain = captain
        self._ship = ship
        self._berth = berth

    def find_ship(self, captain: str) -> str:
        """Give the name of the ship that a captain commands.

        Args:
            captain: The captain's first name.
        """
        if captain != self._captain:
            raise KeyError(captain)
        return self._ship

    def find_berth(self, ship: str) -> int:
        """Give the number of the berth where a ship lies.

        Args:
            ship: The ship's name.
        """
        if ship != self._ship:
            raise KeyError(ship)
        return self._berth


def success(reply: str, record: dict[str, object]) -> bool:
    """Whether the last reply names the captain's berth, and no other number."""
    return re.findall(r"\d+", reply) == [str(record["berth"])]
