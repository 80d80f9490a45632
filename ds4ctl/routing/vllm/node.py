"""One vLLM node, as the router and the Fleet view see it."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ds4ctl.api.routing import BlockGroup, Skipped, VllmStatus
from ds4ctl.config.settings import ModelSettings, NodeSettings
from ds4ctl.errors import Failed
from ds4ctl.routing.vllm import rules
from ds4ctl.routing.vllm.endpoints import endpoints
from ds4ctl.routing.vllm.index import Yielder
from ds4ctl.routing.vllm.tokens import NoTokens, tokens_of
from ds4ctl.text import one_line

if TYPE_CHECKING:
    from ds4ctl.routing.vllm.event_stream import EventStream

log = logging.getLogger(__name__)

TOKENIZE_SECONDS = 1.0


@dataclass(frozen=True)
class Score:
    reusable_tokens: int
    # By the strategy, in tokens, so that it ranks against a ds4 node's reusable tokens.
    score: float
    # None if the node could not be asked.
    prompt_tokens: int | None
    explanation: str
    estimate: bool = False


def judge(match: rules.Match, groups: Sequence[rules.Group], rule: str) -> Score:
    tokens = rules.reusable(match, groups)
    score = float(tokens)
    if rule != "reusable":
        blocks = rules.hybrid_model(match, groups) if rule == "hybrid-model" else rules.longest_prefix(match)
        score = blocks * match.block_size
    return Score(tokens, score, match.prompt_tokens, rules.coverage(match, groups), match.is_estimate(groups))


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


class VllmNode:
    """Nothing here raises. A missing extra or an unusable endpoint is the `error` of its status."""

    def __init__(
        self,
        name: str,
        node_settings: NodeSettings,
        models: Mapping[str, ModelSettings],
        strategy: str,
        *,
        tokenize_seconds: float = TOKENIZE_SECONDS,
    ) -> None:
        self.name = name
        self.settings = node_settings
        self.models = models
        self.strategy = strategy
        self._tokenize_seconds = tokenize_seconds
        self._streams: list[EventStream] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._error: str | None = None

    def configure(self, models: Mapping[str, ModelSettings], strategy: str) -> None:
        """A reload may change these two, which keeps the index."""
        self.models, self.strategy = models, strategy

    def start(self) -> None:
        """Call on the running event loop."""
        try:
            from ds4ctl.routing.vllm.event_stream import EventStream

            self._streams = [EventStream(self.name, rank) for rank in endpoints(self.settings)]
        except ImportError as error:
            self._error = (
                f"vLLM nodes need the `vllm` extra, and {error.name} is missing. "
                "Install ds4ctl with it, as in `pip install '.[vllm]'`, and restart the daemon."
            )
        except Failed as error:
            self._error = one_line(str(error))
        if self._error:
            log.warning("node %s: %s", self.name, self._error)
        self._tasks = [asyncio.create_task(stream.run()) for stream in self._streams]

    async def close(self) -> None:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _problem(self) -> str | None:
        if self._streams and all(stream.connected for stream in self._streams):
            return None
        errors = (stream.error for stream in self._streams if stream.error)
        return self._error or next(errors, f"no event stream at {self.settings.vllm_events}")

    def status(self) -> VllmStatus:
        streams, indexes = self._streams, [stream.index for stream in self._streams]
        problem = self._problem()
        blocks = sum(map(len, indexes))
        answers = [stream.replays for stream in streams if stream.replays is not None]
        is_known = any(stream.batches or stream.replays for stream in streams)
        is_partial = any(index.partial for index in indexes)
        return VllmStatus(
            reachable=any(stream.connected for stream in streams),
            connected=problem is None,
            error=problem,
            replay=all(answers) if answers else None,
            index=("partial" if is_partial else "whole") if is_known else None,
            blocks=blocks,
            tiers=dict(sum((index.tier_blocks() for index in indexes), Counter())),
            groups=self._coverage(blocks),
            partial_evictions=sum(index.partial_evictions for index in indexes),
            batches=sum(stream.batches for stream in streams),
            gaps=sum(stream.gaps for stream in streams),
            restarts=sum(stream.restarts for stream in streams),
            skipped=Skipped(
                malformed=sum(stream.malformed for stream in streams),
                unknown_events=sum(stream.unknown_events for stream in streams),
                unknown_parent=sum(index.unknown_parents for index in indexes),
                over_limit=sum(index.forgotten for index in indexes),
            ),
        )

    def _coverage(self, blocks: int) -> list[BlockGroup]:
        groups = {number: group for stream in self._streams for number, group in stream.index.groups.items()}
        rows = []
        for number, group in sorted(groups.items()):
            held = sum(stream.index.group_blocks(number) for stream in self._streams)
            rows.append(
                BlockGroup(
                    group=number,
                    kind=group.kind,
                    window=group.window,
                    block_size=group.block_size,
                    blocks=held,
                    coverage=held / blocks if blocks else None,
                )
            )
        return rows

    async def score(self, request: dict[str, Any], path: str) -> Score:
        if not any(stream.connected for stream in self._streams):
            return Score(0, 0.0, None, str(self._problem()))
        try:
            tokens = await tokens_of(self.settings.url, request, path, self._tokenize_seconds)
            return await self._score(tokens, _text(request.get("model")), _text(request.get("cache_salt")))
        except NoTokens as reason:
            return Score(0, 0.0, None, str(reason))
        except Exception as error:
            # Only the type is shown, since the message might quote the prompt.
            return Score(0, 0.0, None, f"the request cannot be scored ({type(error).__name__})")

    async def _score(self, tokens: list[int], model: str | None, salt: str | None) -> Score:
        windows = self.models[model].windows if model is not None and model in self.models else None
        rule = "longest-prefix" if self.strategy == "hybrid-model" and windows is None else self.strategy
        scores, yielder = [], Yielder()
        for stream in self._streams:
            size, groups = stream.index.block_size, rules.groups_of(windows, stream.index.groups)
            if not (size and stream.connected):
                scores.append(Score(0, 0.0, len(tokens), "no blocks are known"))
                continue
            blocks = []
            for held in stream.index.matching(tokens, model, salt):
                blocks.append(held)
                await yielder.yield_if_due()
            scores.append(judge(rules.Match(blocks, size, len(tokens)), groups, rule))
        unsure = any(score.estimate for score in scores)
        notes = {
            max(scores, key=lambda score: score.score).explanation: True,
            "the registry lacks this model, so by longest prefix": rule != self.strategy,
            "an estimate, as groups differ in block size or kind": unsure,
            f"an estimate: the mean of {len(scores)} ranks, as vLLM picks one": len(scores) > 1,
            "the index is partial": any(stream.index.partial for stream in self._streams),
        }
        return Score(
            int(fmean(score.reusable_tokens for score in scores)),
            fmean(score.score for score in scores),
            len(tokens),
            "; ".join(note for note, applies in notes.items() if applies),
            unsure or len(scores) > 1,
        )
