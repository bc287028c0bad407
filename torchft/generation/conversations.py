"""One rank's conversations, which pause after each turn until their caller has responded to it."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from torchft.generation.scheduler import Batch, Request

WAIT_SECONDS = 0.05  # the longest that a rank waits for responses, before it meets the other ranks again

NextPrompt = list[int] | None  # None ends the conversation

# Is told a conversation's index and its turn that has just ended. See `Generator.converse`.
Respond = Callable[[int, Request], Future[NextPrompt] | NextPrompt]


class Conversations:
    """`Conversations` passes the turns that a `Batch` ends to `respond`, and gives it their next turns.

    `make_turn(index, number, prompt)` makes a turn's request, or gives None if the prompt cannot be answered.
    `Generator.converse` describes the other arguments.
    """

    def __init__(
        self,
        prompts: Sequence[list[int]],
        make_turn: Callable[[int, int, list[int]], Request | None],
        make_batch: Callable[[Sequence[Request]], Batch],
        respond: Respond,
        lock_step: bool,
    ) -> None:
        self.turns: list[list[Request]] = [[] for _ in prompts]
        self._make_turn = make_turn
        self._respond = respond
        self._lock_step = lock_step
        self._indexes: dict[Request, int] = {}  # of each unfinished turn's conversation
        self._unanswered: list[Request] = []  # turns that the last pass has ended
        self._responses: dict[int, Future[NextPrompt] | NextPrompt] = {}  # by paused conversation
        for index, prompt in enumerate(prompts):
            self._add_turn(index, prompt)
        self._batch = make_batch(list(self._indexes))

    @property
    def any_is_paused(self) -> bool:
        return bool(self._responses)

    @property
    def any_is_unanswered(self) -> bool:
        return bool(self._unanswered)

    def is_ready(self) -> bool:
        """Take in the responses that are due, and return whether there is a forward pass to make."""
        self._resume([index for index, response in self._responses.items() if self._is_due(response)])
        if self._lock_step and not self._batch.is_ready() and all(map(_is_done, self._responses.values())):
            self._resume(sorted(self._responses))
        return self._batch.is_ready()

    def advance(self) -> None:
        """Make a forward pass. If it ends any turns, call `ask_for_responses` next."""
        self._unanswered = self._batch.advance()

    def ask_for_responses(self) -> None:
        """Ask for a response to each turn that the last pass has ended."""
        while self._unanswered:
            turn = self._unanswered.pop(0)
            index = self._indexes.pop(turn)
            self._responses[index] = self._respond(index, turn)
            if self._responses[index] is None:  # its room is of use to others at once
                self._resume([index])

    def wait(self) -> None:
        """Wait a moment for a response. If none comes, let a conversation that waits for room have some."""
        pending = [each for each in self._responses.values() if isinstance(each, Future) and not each.done()]
        done, _ = wait(pending, WAIT_SECONDS, FIRST_COMPLETED)
        if pending and not (done or self._lock_step):
            self._batch.evict_paused()

    def _is_due(self, response: Future[NextPrompt] | NextPrompt) -> bool:
        """Return whether a response is taken in while others decode. In lock step, no future is."""
        return not isinstance(response, Future) if self._lock_step else _is_done(response)

    def _resume(self, indexes: Sequence[int]) -> None:
        """Give each of these paused conversations its next turn, or end it, as its response says."""
        for index in indexes:
            response = self._responses.pop(index)
            prompt = response.result() if isinstance(response, Future) else response
            paused = self.turns[index][-1]
            if prompt is not None and (turn := self._add_turn(index, prompt)):
                self._batch.resume(paused, turn)
            else:
                self._batch.finish(paused)

    def _add_turn(self, index: int, prompt: list[int]) -> Request | None:
        if not prompt:
            raise ValueError(f"conversation {index} was given an empty prompt. None is what ends one")
        turn = self._make_turn(index, len(self.turns[index]), list(prompt))
        if turn:
            self.turns[index].append(turn)
            self._indexes[turn] = index
        return turn


def _is_done(response: Future[NextPrompt] | NextPrompt) -> bool:
    return not isinstance(response, Future) or response.done()
