"""The Overview's keys that change something. Each runs a ds4ctl command, after asking."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ds4ctl.api.findings import Finding
from ds4ctl.config.load import list_presets, load_config
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.text import plain
from ds4ctl.tui.widgets.dialogs import Choice
from ds4ctl.tui.wording import words

if TYPE_CHECKING:
    from ds4ctl.tui.app import Dashboard

_OPTION_WIDTH = 70


async def _choose(app: "Dashboard", title: str, findings: Sequence[Finding]) -> Finding | None:
    if len(findings) == 1:
        return findings[0]
    at = await app.push_screen_wait(Choice(title, [f"{each.id}: {each.summary}" for each in findings]))
    return None if at is None else findings[at]


async def apply_remedy(app: "Dashboard", findings: Sequence[Finding]) -> None:
    finding = await _choose(app, "Apply the remedy of", [each for each in findings if each.change])
    if finding and (change := finding.change):
        question = f"Apply the remedy for {finding.id}? {finding.summary} {finding.remedy}"
        if change.key.startswith(("server.", "presets.", "cache.budget")):
            question += " The server may restart once it is idle, and loading takes minutes."
        app.run_cli(["config", "set", "--", change.key, change.value], question)


async def dismiss_finding(app: "Dashboard", findings: Sequence[Finding]) -> None:
    if finding := await _choose(app, "Dismiss", findings):
        app.run_cli(["doctor", "--dismiss", finding.id], f"Dismiss {finding.id}? {finding.summary}")


async def switch_preset(app: "Dashboard", home: Home) -> None:
    try:
        config = await asyncio.to_thread(load_config, home.config)
    except Failed as error:
        app.notify(plain(str(error)), severity="error", markup=False)
        return
    if not config.presets:
        app.notify(list_presets(config.presets), markup=False, timeout=10)
        return
    names, options = [*config.presets, None], []
    for name in names:
        server, mark = config.with_preset(name).server, "●" if name == config.server.preset else "○"
        option = f"{mark} {name or 'no preset'}: context {server.ctx:,}, {server.model.name}"
        options.append(words(option).truncate(_OPTION_WIDTH, ellipsis=True).plain)
    if (at := await app.push_screen_wait(Choice("Presets", options))) is not None:
        name, cost = names[at], "The server restarts once it is idle, and loading takes minutes."
        if name == config.server.preset:
            app.notify("The config has that choice already.")
        elif name is None:
            app.run_cli(["use", "default"], f"Go back to the model with no preset? {cost}")
        else:
            app.run_cli(["use", name], f"Switch to {name}? {cost}")
