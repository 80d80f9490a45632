"""What the config and pi-ds4's DS4_SUPPORT_* variables together ask of the checkout."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ds4ctl.config.settings import Config, SourceSettings
from ds4ctl.home import Home
from ds4ctl.text import one_line

Mode = Literal["pinned", "frozen", "override", "dev", "packaged"]
PIN_VARIABLE = "DS4_SUPPORT_PIN"


@dataclass(frozen=True)
class SourceSpec:
    mode: Mode
    reason: str | None
    """Why the configured pin does not rule, or None when it does."""
    repo: str
    ref: str
    pin: str | None
    """As written, so not always a full commit. None until the first start, and when frozen or dev."""
    checkout: Path
    variables: tuple[str, ...] = ()
    """The environment variables that chose the mode."""
    patches: tuple[str, ...] = ()
    """The entries of `source.patches`, in the modes that apply them."""
    pinned_by: str | None = None
    """The branch, tag or pull request that the pin was given by."""


def source_of(config: Config, home: Home, environ: Mapping[str, str]) -> SourceSpec:
    spec = read_source_spec(config.source, home.checkout, environ)
    if binary := config.server.packaged_binary:
        reason = one_line(f"server.binary names a packaged server, {binary}, so nothing is built.")
        spec = SourceSpec("packaged", reason, spec.repo, spec.ref, None, spec.checkout)
    if config.source.patches and not spec.patches:
        return replace(spec, reason=f"{spec.reason} The patches are not applied.")
    return spec


def read_source_spec(
    source: SourceSettings, default_checkout: Path, environ: Mapping[str, str]
) -> SourceSpec:
    checkout = source.checkout or default_checkout
    pin = environ.get(PIN_VARIABLE)
    repo = environ.get("DS4_SUPPORT_REPO", "").strip()
    branch = environ.get("DS4_SUPPORT_BRANCH", "").strip()
    replacing = tuple(
        name for name, value in (("DS4_SUPPORT_REPO", repo), ("DS4_SUPPORT_BRANCH", branch)) if value
    )
    base = SourceSpec("pinned", None, repo or source.repo, branch or source.ref, None, checkout)

    if os.path.islink(checkout):
        reason = f"The checkout is a link to {os.path.realpath(checkout)}, a dev tree whose own binary runs."
        return replace(base, mode="dev", reason=one_line(reason))
    if pin is not None:
        variables = (PIN_VARIABLE, *replacing)
        if pin := pin.strip():
            reason = one_line(f"DS4_SUPPORT_PIN={pin} stands in for the configured pin.")
            return replace(
                base,
                mode="override",
                reason=reason,
                pin=pin,
                variables=variables,
                patches=source.patches,
                pinned_by=pin,
            )
        reason = "DS4_SUPPORT_PIN is set and empty, so the checkout stays where it is."
        return replace(base, mode="frozen", reason=reason, variables=variables)
    if replacing:
        reason = f"With {' and '.join(replacing)} set, the pin is off and the checkout stays where it is."
        return replace(base, mode="frozen", reason=reason, variables=replacing)
    # The name carries its commit, so that it lapses when the pin is edited by hand.
    name, _, commit = (source.pinned_by or "").rpartition("@")
    pinned_by = name if name and commit and (source.pin or "").startswith(commit) else None
    return replace(base, pin=source.pin or None, patches=source.patches, pinned_by=pinned_by)
