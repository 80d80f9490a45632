"""The finding about a conversation that has nearly filled the context, or that was refused for its length."""

from ds4ctl.api import events as ev
from ds4ctl.clients.table import CLIENTS, Purpose
from ds4ctl.doctor.client_advice import client_name
from ds4ctl.doctor.counts import FindingCounts, Line, Period
from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import span_of
from ds4ctl.ds4.health import CONTEXT_FULL
from ds4ctl.ds4.log.phrases import refused_prompt
from ds4ctl.units import counted

_NEARLY_FULL = 0.9


class ContextFull(Detector):
    id = "context-full"
    _limit = 0

    def on_event(self, event: ev.Event) -> None:
        ctx = self.context.setup.ctx
        if isinstance(event, ev.ProxiedEvent):
            if event.error == "context-full":
                self._count(event, "refused", event.describe(), event.prompt_tokens, event.context_tokens)
        elif isinstance(event, ev.RequestEvent):
            tokens = event.prompt_tokens + (event.output_tokens or 0)
            if event.error and CONTEXT_FULL.search(event.error):
                self._count(event, "refused", f"{span_of(event)} {event.error}", tokens, ctx)
            elif ctx and tokens > ctx * _NEARLY_FULL:
                self._count(event, "near", f"{span_of(event)} gen={event.output_tokens or 0}", tokens, ctx)
        elif isinstance(event, ev.EngineErrorEvent) and (refusal := refused_prompt(event.message)):
            self._count(event, "refused", event.message, int(refusal[1]), int(refusal[2]))
        elif isinstance(event, ev.ListeningEvent) and (event.ctx or 0) > self._limit:
            # A larger context is the remedy.
            self.context.counts.forget(self.id)

    def _count(self, event: ev.Event, form: str, text: str, tokens: int | None, limit: int | None) -> None:
        self._limit = limit or self.context.setup.ctx or 0
        counts = self.count(event.time, form, [Line(event.time, text)], tokens or 0)
        if isinstance(event, (ev.RequestEvent, ev.ProxiedEvent)):
            counts.blame(event.client)

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return counts.count > 0

    def summary(self, counts: FindingCounts, period: Period) -> str:
        size = f"{counts.largest:,} tokens of {self._limit:,}" if counts.largest and self._limit else ""
        if refused := counts.forms["refused"]:
            facts = ", ".join(filter(None, (counted(refused, "time"), size)))
            return f"A prompt was refused as too long for the context ({facts})"
        return f"A conversation has nearly filled the context ({size})"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        advice = "Compact the conversation, or start a new one."
        client = CLIENTS.get(client_name(max(counts.clients, key=counts.clients.__getitem__, default="")))
        if client and setup.ctx:
            name = next(
                each.name
                for each in client.settings
                if each.purpose == Purpose.CONTEXT and each.value == "$ctx"
            )
            advice += (
                f" {client.title} compacts in time if it knows the size, which `ds4ctl launch {client.name}` "
                f"tells it ({name.replace('$model', 'MODEL')}={setup.ctx})."
            )
        else:
            advice += " Tell the client the context's size, so that it compacts in time."
        return f"{advice} For more room, raise {'server.ctx' if setup.managed else '--ctx'} if memory allows."
