"""Which conversation a request belongs to, judged by digests of its messages and of the replies so far."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from ds4ctl.proxy.digests import ReplyDigest, RequestDigest
from ds4ctl.proxy.journal import Change, Entry

MOST_CONVERSATIONS = 300
_KEPT_REQUESTS = 3
_KEPT_MARKS = 8


class Seen(msgspec.Struct, array_like=True):
    """What is kept of a request."""

    request_id: str
    conversation: str
    client: str | None
    system: int
    tools: int
    steps: int
    chain: int
    question: int
    """The digest of the last step."""
    marks: list[int]
    """Those of the opening, and of the latest replies in its history."""
    follows: str | None = None
    change: Change | None = None
    is_open: bool = True
    has_failed: bool = False
    reply: ReplyDigest = msgspec.field(default_factory=ReplyDigest)
    session: int = 0

    @property
    def opening(self) -> str:
        return f"{self.system:08x}{self.tools:08x}"


class _Likeness(NamedTuple):
    """Compared field by field, so the strongest evidence comes first."""

    is_next_turn: bool
    has_its_reply: bool
    extends: bool
    shared_marks: int
    has_reply_in_place: bool
    has_same_session: bool
    """This tells apart two agents that have said and heard the same."""
    is_last: bool
    has_same_system: bool

    @property
    def is_enough(self) -> bool:
        return any(self[:5])


class Conversations:
    def __init__(self, earlier: Iterable[Entry] = ()) -> None:
        self._conversations: dict[str, deque[Seen]] = {}
        """The one that was last used is last."""
        for digests in {entry.request_id: entry.digests for entry in earlier if entry.digests}.values():
            with suppress(msgspec.DecodeError):
                seen = msgspec.json.decode(digests, type=Seen)
                seen.has_failed, seen.is_open = seen.has_failed or seen.is_open, False
                self._keep(seen)

    def identify(self, request_id: str, client: str | None, request: RequestDigest, session: int = 0) -> Seen:
        """A new conversation is named after its first request."""
        steps = request.steps
        replies = [number for number, step in enumerate(steps) if step.reply]
        marks = [step.reply.mark(steps[n - 1].own) for n, step in enumerate(steps) if n and step.reply]
        opening = steps[max(replies[0] - 1, 0) if replies else -1].chain
        seen = Seen(
            request_id, request_id, client, request.system, request.tools, len(steps), steps[-1].chain,
            steps[-1].own, [opening, *marks[-_KEPT_MARKS:]], session=session,
        )  # fmt: skip
        if replies:
            earlier = self._most_alike(seen, request, replies[-1], {opening, *marks}, marks[-1:])
        else:
            earlier = self._failed_opening(client, request)
        if earlier and not self._is_fork(earlier, request, [opening, *marks]):
            last = self._conversations[earlier.conversation][-1]
            seen.conversation, seen.follows = last.conversation, last.request_id
            seen.change = _change(last, request)
        self._keep(seen)
        return seen

    def _failed_opening(self, client: str | None, request: RequestDigest) -> Seen | None:
        """Two agents may open alike, so a request with no reply in it continues only one that failed."""
        lasts = (kept[-1] for kept in reversed(self._conversations.values()))
        return next((s for s in lasts if s.client == client and s.has_failed and _extends(request, s)), None)

    def _most_alike(
        self, new: Seen, request: RequestDigest, place: int, marks: set[int], last_mark: list[int]
    ) -> Seen | None:
        """`place` is that of the request's last reply. Of equals, the most recent is taken."""
        best: tuple[_Likeness, Seen] | None = None
        for kept in self._conversations.values():
            for seen in kept if kept[0].client == new.client else ():
                extends, is_last = _extends(request, seen), seen is kept[-1]
                is_in_place = bool(seen.reply.value) and place == seen.steps and _has_reply(request, seen)
                likeness = _Likeness(
                    is_next_turn=extends and is_last and is_in_place,
                    has_its_reply=bool(seen.reply.value) and seen.reply.mark(seen.question) in last_mark,
                    extends=extends and place <= seen.steps,
                    shared_marks=len(marks.intersection(seen.marks)),
                    has_reply_in_place=is_in_place and is_last,
                    has_same_session=seen.session == new.session,
                    is_last=is_last,
                    has_same_system=seen.system == request.system,
                )
                if likeness.is_enough and (not best or likeness >= best[0]):
                    best = likeness, seen
        return best[1] if best else None

    def _is_fork(self, earlier: Seen, request: RequestDigest, marks: list[int]) -> bool:
        """Going back is a rewrite, unless the other branch lives on too, as a reply of its own shows."""
        kept = self._conversations[earlier.conversation]
        last = kept[-1]
        if earlier is last or not _extends(request, earlier) or _extends(request, last):
            return False
        after = kept[kept.index(earlier) + 1]
        is_own_branch = after.steps <= earlier.steps or after.marks[-1] not in marks
        return last.is_open or (after.change is Change.HISTORY and is_own_branch)

    def _keep(self, seen: Seen) -> None:
        kept = self._conversations.pop(seen.conversation, None) or deque(maxlen=_KEPT_REQUESTS)
        kept.append(seen)
        self._conversations[seen.conversation] = kept
        if len(self._conversations) > MOST_CONVERSATIONS:
            del self._conversations[next(iter(self._conversations))]


def _extends(request: RequestDigest, seen: Seen) -> bool:
    return 0 < seen.steps <= len(request.steps) and request.steps[seen.steps - 1].chain == seen.chain


def _reply_after(request: RequestDigest, seen: Seen) -> ReplyDigest:
    return request.steps[seen.steps].reply or ReplyDigest()


def _has_reply(request: RequestDigest, seen: Seen) -> bool:
    return _reply_after(request, seen).value == seen.reply.value


def _change(last: Seen, request: RequestDigest) -> Change:
    if request.system != last.system:
        return Change.SYSTEM
    if request.tools != last.tools:
        return Change.TOOLS
    if not _extends(request, last):
        return Change.HISTORY
    if len(request.steps) == last.steps:
        return Change.REPEATED
    # With tools, the server keeps earlier reasoning in the prompt, so the client has to send it back.
    is_back = _reply_after(request, last).has_reasoning or last.chain in request.restored
    is_whole = _has_reply(request, last) and not (request.tools and last.reply.has_reasoning and not is_back)
    return Change.APPENDED if is_whole else Change.REPLY
