"""Textual's footer, rebuilt only when its keys change."""

from textual.widgets import Footer


class KeyFooter(Footer):
    _built_for: object = None

    async def recompose(self) -> None:
        """Textual asks for this at every change of focus, and it mounts a new widget for each key."""
        keys = [(active.binding, active.enabled) for active in self.screen.active_bindings.values()]
        if (keys, self.show_command_palette) == self._built_for:
            return
        self._built_for = (keys, self.show_command_palette)
        await super().recompose()
        # Each key is bound to `compact`, and Textual 8.2 frees removed keys only when `compact` is set.
        # Without this, every change of view would keep about 200 KiB.
        self.mutate_reactive(Footer.compact)
