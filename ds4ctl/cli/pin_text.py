"""How `status` and `pin` say what is on top of the pin. `status` imports this, so it stays light."""

from ds4ctl.api.status import PinInfo


def carried_lines(pin: PinInfo) -> list[str]:
    lines = [f"+ {patch.name} ({patch.state_with_files}) {patch.subject}".rstrip() for patch in pin.patches]
    if pin.edits:
        lines.append(f"+ local edits ({pin.edits})")
    if pin.binary and pin.mode != "packaged":
        lines.append(f"runs the program {pin.binary}")
    return lines
