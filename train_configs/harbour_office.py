"""An environment for agent.toml: a harbour office, where finding a captain takes two dependent calls."""

import re


class HarbourOffice:
    """Knows one record's captain, ship and berth. The berth can be looked up only by the ship's name."""

    def reset(self, captain: str, ship: str, berth: int, **other_columns: object) -> None:
        self._captain = captain
        self._ship = ship
        self._berth = berth

    def find_ship(self, captain: str) -> str:
        """Give a captain's ship."""
        if captain != self._captain:
            raise KeyError(captain)
        return self._ship

    def find_berth(self, ship: str) -> int:
        """Give a ship's berth."""
        if ship != self._ship:
            raise KeyError(ship)
        return self._berth


def success(reply: str, record: dict[str, object]) -> bool:
    """Whether the last reply names the captain's berth, and no other number."""
    return re.findall(r"\d+", reply) == [str(record["berth"])]
