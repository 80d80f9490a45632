"""From the config to a build that can run: prepare beside what is running, then commit the pin."""

import filecmp
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from ds4ctl.api.builds import PatchInfo, UpdateCheck
from ds4ctl.build.builder import Builder, Source
from ds4ctl.build.history import BuildHistory, edit_history
from ds4ctl.build.make import Make
from ds4ctl.build.store import Build, BuildStore, source_key
from ds4ctl.config.edit import set_settings
from ds4ctl.config.load import check_settings
from ds4ctl.config.settings import Config, SourceSettings
from ds4ctl.config.toml_file import decode, parse_toml, read_file
from ds4ctl.errors import BadInput, Failed, Refused
from ds4ctl.home import Home
from ds4ctl.host.macos import Awake, staying_awake
from ds4ctl.job import Cancelled, Job
from ds4ctl.pin.checkout import Checkout, ensure_clone, locked
from ds4ctl.pin.export import edits_digest, export_edited
from ds4ctl.pin.guard import STAY_PUT, changed_files, check_move, listing
from ds4ctl.pin.mode import read_source_spec, source_of
from ds4ctl.pin.move import repair
from ds4ctl.pin.patches.applying import apply_in_order
from ds4ctl.pin.patches.from_file import PatchFile
from ds4ctl.pin.patches.patch import make_entry
from ds4ctl.pin.patches.store import PatchStore
from ds4ctl.pin.patches.tree import PatchedTree
from ds4ctl.pin.upstream import Unreachable, check_name, is_commit_id, is_full_commit
from ds4ctl.units import short_commit
from ds4ctl.update.check import check_update, notes_on_update, refuse_conflicts
from ds4ctl.update.patch_set import PatchChange, store_patches
from ds4ctl.update.prepared import PreparedBuild
from ds4ctl.update.unmanaged import UNPACKAGE, prepare_dev_tree, prepare_packaged

_UNMANAGED = ("dev", "packaged")


class Provisioner:
    """Holds the build lock while open. Only `commit_pin` moves HEAD or writes the config."""

    def __init__(
        self, home: Home, config: Config, environ: Mapping[str, str], job: Job, beside_server: bool = False
    ) -> None:
        self._home = home
        self._job = job
        self._environ = {**os.environ, **environ}
        self._config = config
        self._source = source_of(config, home, environ)
        self._patches = PatchStore(home)
        self._store = BuildStore(home.builds)
        make = Make(job, self._environ, config.build.vars, config.server.env, beside_server)
        self._builder = Builder(self._store, config.build.backend, make)
        self._locks = ExitStack()

    def __enter__(self) -> Self:
        self._home.refuse_root()
        self._home.create()
        before = _source_on_disk(self._home.config)
        with _explained(), ExitStack() as locks:
            descriptor = os.open(self._home.build_lock, os.O_RDWR | os.O_CREAT, 0o600)
            locks.callback(os.close, descriptor)
            self._job.lock(descriptor, "Waiting for another ds4ctl command to finish its fetch or build")
            self._store.tidy()
            if self._config.server.keep_awake:
                locks.enter_context(staying_awake(Awake.ALWAYS))
            self._locks = locks.pop_all()
        # The command that we waited for may have moved the pin.
        after = _source_on_disk(self._home.config)
        if self._source.mode == "pinned" and after and after.pin and after != before:
            source = self._config.source.with_pin_of(after)
            self._source = read_source_spec(source, self._home.checkout, {})
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._locks.close()
        if isinstance(error, OSError):
            with _explained():
                raise error

    def hold_override_at(self, commit: str) -> None:
        """Has a branch or tag in DS4_SUPPORT_PIN mean this commit, wherever it points now."""
        if self._source.mode == "override" and not is_full_commit(self._source.pin or ""):
            self._source = replace(self._source, pin=commit)

    def for_start(self, last_good: Build | None) -> PreparedBuild:
        """What should run now. If that cannot be had, an earlier build, with a warning."""
        if self._source.mode in _UNMANAGED:
            return self.for_build(rebuild=False)
        if last_good and not last_good.is_runnable:
            last_good = None
        try:
            with _explained():
                return self.for_build(last_good)
        except Cancelled:
            raise
        except Failed as error:
            pin = self._source.pin
            commit = pin.lower() if pin and is_full_commit(pin) else None
            # A refusal comes from the checkout, and means that the pin must not advance.
            may_advance = commit and not isinstance(error, Refused)
            if may_advance and (at_pin := self._builder.find(commit or "", None, self._source.patches)):
                return PreparedBuild(
                    at_pin, self._source.mode, commit, f"The checkout is out of step. {error}"
                )
            if last_good:
                return self._fallback(last_good, commit, error)
            raise

    def for_build(self, last_good: Build | None = None, rebuild: bool = True) -> PreparedBuild:
        """`rebuild` concerns a dev tree. `last_good` stands in if the checkout may not move to the pin."""
        source = self._source
        if binary := self._config.server.packaged_binary:
            return prepare_packaged(binary, self._config.build.backend)
        if source.mode == "dev":
            tree = Checkout(source.checkout, source.repo, self._job, self._environ)
            return prepare_dev_tree(tree, self._builder, self._job, rebuild)
        return self._frozen() if source.mode == "frozen" else self._pinned(last_good)

    def for_pin(self, ref: str) -> PreparedBuild:
        check_name(ref)
        self._require_pinned()
        return self._repin(self._checkout.upstream.resolve(ref), ref)

    def for_update(self, bad: Mapping[str, str] | None = None) -> PreparedBuild:
        """`bad` gives the reason for each `source_key` that has failed here."""
        self._require_pinned()
        tip = self._tip()
        if bad and (reason := bad.get(source_key(tip, self._source.patches))):
            raise Refused(
                f"The tip, {short_commit(tip)}, is marked bad on this node: {reason}",
                f"Wait for a newer commit, or try it again with `ds4ctl pin {short_commit(tip)}`.",
            )
        pin = self._source.pin and self._checkout.upstream.last_known(self._source.pin)
        notes = notes_on_update(self._home, self._checkout, pin or None, tip, self._source.patches)
        return replace(self._repin(tip, self._source.ref), notes=notes)

    def store_patches(self, wanted: Sequence[str | PatchFile]) -> PatchChange:
        """The first half of `patch add`, which changes nothing that runs."""
        self._require_pinned()
        source, (pin, _) = self._source, self._resolve_pin()
        return store_patches(self._patches, self._checkout, pin, source.ref, source.patches, wanted)

    def for_patches(self, change: PatchChange) -> PreparedBuild:
        """The checkout need not move for this, so its guard rails do not stand in the way."""
        self._require_pinned()
        patches = change.applied_to(self._source.patches)
        prepared = self._pinned(None, patches)
        return replace(prepared, writes_pin=True, patches=patches)

    def patch_states(self) -> Sequence[PatchInfo]:
        """Against a pin that may not be built."""
        tree = PatchedTree(self._checkout.git, self._resolve_pin()[0])
        return apply_in_order(tree, self._patches.load(self._source.patches))

    def for_rollback(self, build: Build) -> PreparedBuild:
        self._require_pinned()
        prepared = self.for_return_to(build)
        if build.edits:
            warning = (
                "This build has local edits, which the pin does not. The next start goes back to the pin "
                f"without them, as does `ds4ctl build`. Its source is in {build.dir}."
            )
        elif self._builder.find(build.commit or "", None, build.patch_entries) != build:
            warning = "It was built with other [build] settings. Put them back, or the next start rebuilds."
        else:
            return prepared
        return replace(prepared, warning=warning)

    def for_return_to(self, build: Build) -> PreparedBuild:
        """Needs no compiler and no network. A checkout that cannot follow is left as it is."""
        prepared = PreparedBuild(build, self._source.mode, build.commit)
        if self._source.mode != "pinned" or not build.commit:
            return prepared
        name = BuildHistory.read(self._home.build_history).pinned_by.get(build.commit)
        prepared = replace(prepared, pinned_by=name, patches=build.patch_entries)
        try:
            with _explained():
                if (head := self._checkout.head()) != build.commit:
                    check_move(self._checkout.git, head, build.commit)
        except Cancelled:
            raise
        except Failed as error:
            return replace(prepared, warning=f"The checkout was left as it is. {error}", writes_pin=True)
        return replace(prepared, moves=True, writes_pin=True)

    def asks_for_other_than(self, build: Build) -> bool:
        """Whether the config names another commit, or other patches."""
        source = self._source
        return bool(source.pin) and (source.pin, source.patches) != (build.commit, build.patch_entries)

    def patches_missing_from(self, build: Build) -> list[str]:
        return [entry for entry in self._source.patches if entry not in build.patch_entries]

    def check_update(self) -> UpdateCheck:
        if self._source.mode in _UNMANAGED:
            self._require_pinned()
        tip = self._tip()
        pin = self._checkout.upstream.resolve(self._source.pin) if self._source.pin else None
        current = self._checkout.head() if self._source.mode == "frozen" else pin
        return check_update(self._home, self._checkout, current, tip, self._source.patches)

    def commit_pin(self, prepared: PreparedBuild) -> None:
        """Raises `Refused`, having changed nothing, if the tree has become dirty since it was prepared."""
        if not prepared.commit or not prepared.changes_pin:
            return
        if self._source.mode in _UNMANAGED:
            self._require_pinned()
        head = self._checkout.head()
        # The config comes last. Until it is written the old pin rules, and a start moves back to it.
        if prepared.moves:
            self._checkout.move_to(prepared.commit)
        else:
            self._checkout.keep(prepared.commit)
        if prepared.writes_pin:
            self._write_pin(prepared.commit, prepared, head)

    def commit_pin_or_warn(self, prepared: PreparedBuild) -> PreparedBuild:
        """For a build that runs whether or not the checkout can follow it."""
        try:
            self.commit_pin(prepared)
        except Refused as error:
            self.commit_pin(replace(prepared, moves=False))
            return prepared.with_warning(f"Serving the pin, built apart from the checkout. {error}")
        return prepared

    def _write_pin(self, commit: str, prepared: PreparedBuild, head_before: str | None) -> None:
        name = None if is_commit_id(prepared.pinned_by or "", commit) else prepared.pinned_by
        values: dict[str, object] = {
            "source.pin": commit,
            "source.pinned_by": name and make_entry(name, commit),
        }
        patches = self._source.patches if prepared.patches is None else prepared.patches
        if patches != self._source.patches:
            values["source.patches"] = patches
        try:
            set_settings(self._home.config, values)
        except (Failed, OSError):
            if head_before:
                with suppress(Failed, OSError):
                    self._checkout.move_to(head_before)
            raise
        self._source = replace(self._source, pin=commit, patches=patches, pinned_by=name)
        with edit_history(self._home.build_history) as history:
            history.note_name(commit, name)

    @cached_property
    def _checkout(self) -> Checkout:
        source = self._source
        checkout = ensure_clone(
            source.checkout,
            source.repo,
            source.ref,
            self._job,
            self._environ,
            need_ref=source.mode == "frozen",
        )
        with ExitStack() as lock:
            lock.enter_context(locked(checkout.path, self._job))
            repair(checkout.git)
            self._locks.enter_context(lock.pop_all())
        return checkout

    def _require_pinned(self) -> None:
        source = self._source
        if source.mode == "dev":
            raise Refused(
                f"{source.reason} ds4ctl neither fetches nor moves it.",
                "Use git there and then `ds4ctl build`, "
                f"or remove the link: `rm {shlex.quote(str(source.checkout))}`.",
            )
        if source.mode == "packaged":
            raise Refused(str(source.reason), f"Upgrade it with its package manager, or {UNPACKAGE}.")
        if source.mode != "pinned":
            raise Refused(
                f"{source.reason} That would overrule a new pin.",
                f"Run `unset {' '.join(source.variables)}` and try again. A running daemon keeps the "
                "variables that it started with, so then run `ds4ctl restart --daemon` too, "
                "or `ds4ctl service install` if it is a service.",
            )

    def _tip(self) -> str:
        try:
            return self._checkout.upstream.resolve(self._source.ref, local_names=False)
        except BadInput as error:
            raise BadInput(error.message, "Set source.ref to the branch to follow.") from error

    def _repin(self, commit: str, name: str) -> PreparedBuild:
        if (head := self._checkout.head()) != commit:
            check_move(self._checkout.git, head, commit)
        prepared = self._obtain(commit, None, self._source.patches)
        warning = self._unbuilt_edits(prepared.build) if head == commit else None
        return replace(prepared, warning=warning, moves=True, writes_pin=True, pinned_by=name)

    def _pinned(self, last_good: Build | None, patches: tuple[str, ...] | None = None) -> PreparedBuild:
        commit, offline = self._resolve_pin()
        head = self._checkout.head()
        moves, warning = True, None
        try:
            if head != commit:
                check_move(self._checkout.git, head, commit)
        except Refused as refusal:
            if last_good and last_good.commit != commit:
                return self._fallback(last_good, commit, refusal)
            moves, warning = False, f"Serving the pin, built apart from the checkout. {refusal}"
        prepared = self._obtain(commit, None, self._source.patches if patches is None else patches)
        if head == commit:
            warning = self._unbuilt_edits(prepared.build)
        return replace(
            prepared.with_warning(warning).with_warning(offline),
            pinned_by=self._name_of_pin(commit),
            moves=moves,
            writes_pin=self._source.mode == "pinned" and self._source.pin != commit,
        )

    def _name_of_pin(self, commit: str) -> str | None:
        source = self._source
        if source.pin:
            return source.pinned_by if is_commit_id(source.pin, commit) else source.pin
        return source.ref if self._checkout.is_our_clone else None

    def _resolve_pin(self) -> tuple[str, str | None]:
        """The commit, and a warning if it may be out of date."""
        pin, checkout = self._source.pin, self._checkout
        # With no pin yet, someone's own checkout is pinned where they left it.
        if not pin and not checkout.is_our_clone and (head := checkout.head()):
            return head, None
        try:
            return checkout.upstream.resolve(pin) if pin else self._tip(), None
        except Unreachable as error:
            name = pin or self._source.ref
            if not (commit := checkout.upstream.last_known(name)):
                raise
            return commit, f"Using {name} as it was last fetched. {error.message}"

    def _frozen(self) -> PreparedBuild:
        if not (head := self._checkout.head()):
            raise Failed(f"{self._checkout.path} has no commit checked out.", "Check out a commit there.")
        return self._obtain(head, edits_digest(self._checkout.git))

    def _obtain(self, commit: str, edits: str | None = None, patches: tuple[str, ...] = ()) -> PreparedBuild:
        if build := self._builder.find(commit, edits, patches):
            return PreparedBuild(build, self._source.mode, commit)
        git = self._checkout.git
        tree = PatchedTree(git, commit)
        outcomes = apply_in_order(tree, self._patches.load(patches))
        refuse_conflicts(outcomes, commit, is_pin=commit == self._source.pin, carried=self._source.patches)
        for patch in outcomes:
            self._job.report(
                f"{patch.name} is {'merged, and skipped' if patch.state == 'merged' else 'applied'}"
            )
        export = partial(export_edited, git, edits) if edits else tree.export
        source = Source(commit, self._checkout.describe(commit).subject, edits, export, tuple(outcomes))
        return PreparedBuild(self._builder.build(source), self._source.mode, commit, built=True)

    def _unbuilt_edits(self, build: Build) -> str | None:
        changed = changed_files(self._checkout.git)
        if build.patches:
            # Edits that were added as a patch stay in the checkout, and are in the build too.
            changed = [name for name in changed if not _is_same(self._checkout.path / name, build.dir / name)]
        if not changed:
            return None
        return f"The checkout is dirty, and its changes are not in the build:\n{listing(changed)}\n{STAY_PUT}"

    def _fallback(self, build: Build, commit: str | None, error: Failed) -> PreparedBuild:
        warning = f"Serving the last good build, {build.name}. {error}"
        return PreparedBuild(build, self._source.mode, commit, warning)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise Failed(
            f"Cannot prepare the server: {error.strerror or error}{where}.",
            "Check the free space and permissions there.",
        ) from error


def _is_same(one: Path, other: Path) -> bool:
    try:
        return filecmp.cmp(one, other, shallow=False)
    except OSError:
        return not (os.path.lexists(one) or os.path.lexists(other))


def _source_on_disk(config: Path) -> SourceSettings | None:
    """Whatever is wrong with the rest of the file."""
    try:
        values, _ = check_settings(parse_toml(decode(read_file(config), config).text, config), config)
    except BadInput:
        return None
    return SourceSettings(**values.get(("source",), {}))
