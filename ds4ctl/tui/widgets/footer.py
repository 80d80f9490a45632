"""Textual's footer, less a memory leak."""

from textual.widgets import Footer


class KeyFooter(Footer):
    async def recompose(self) -> None:
        await super().recompose()
        # Each key is bound to `compact`, and Textual 8.2 frees removed keys only when `compact` is set.
        # Without this, every change of view would keep about 200 KiB.
        self.mutate_reactive(Footer.compact)
