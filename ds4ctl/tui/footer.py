"""The keys at the foot of the screen."""

from textual.widgets import Footer


class Keys(Footer):
    async def recompose(self) -> None:
        """Each key watches `compact`, and Textual lets go of removed watchers only when that changes."""
        await super().recompose()
        self.mutate_reactive(Footer.compact)
