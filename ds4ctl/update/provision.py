"""From the config to a build that can run: prepare beside what is running, then commit the pin."""

import importlib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from ds4ctl.api.builds import UpdateCheck
from ds4ctl.build.builder import Builder, Source
from ds4ctl.build.make import Make, binary_stamp
from ds4ctl.build.store import Build, BuildStore
from ds4ctl.config.edit import set_setting
from ds4ctl.config.settings import Config
from ds4ctl.config.toml_file import decode, parse_toml, read_file
from ds4ctl.errors import BadInput, Failed, Refused
from ds4ctl.home import Home
from ds4ctl.host.awake import Awake, staying_awake
from ds4ctl.job import Cancelled, Job
from ds4ctl.pin.checkout import Checkout, ensure_clone, locked
from ds4ctl.pin.export import edits_digest, export_commit, export_edited
from ds4ctl.pin.guard import STAY_PUT, changed_files, check_move, listing
from ds4ctl.pin.mode import read_source_spec
from ds4ctl.pin.move import repair
from ds4ctl.pin.upstream import Unreachable, check_name, is_full_commit
from ds4ctl.units import short_commit


@dataclass(frozen=True)
class PreparedBuild:
    build: Build
    mode: str
    commit: str | None
    """The pin, or HEAD when frozen or dev. It differs from `build.commit` when an older build stands in."""
    warning: str | None = None
    built: bool = False
    """Whether the compiler ran."""
    moves: bool = False
    """Whether `commit_pin` puts the checkout at `commit`."""
    writes_pin: bool = False
    """Whether `commit_pin` writes `commit` to the config."""

    @property
    def changes_pin(self) -> bool:
        return self.moves or self.writes_pin


class Provisioner:
    """Holds the build lock while open. Only `commit_pin` moves HEAD or writes the config."""

    def __init__(
        self, home: Home, config: Config, environ: Mapping[str, str], job: Job, beside_server: bool = False
    ) -> None:
        self._home = home
        self._job = job
        self._environ = {**os.environ, **environ}
        self._source = read_source_spec(config.source, home.checkout, environ)
        self._store = BuildStore(home.builds)
        make = Make(job, self._environ, config.build.vars, config.server.env, beside_server)
        self._builder = Builder(self._store, config.build.backend, make)
        self._locks = ExitStack()
        self._keep_awake = config.server.keep_awake

    def __enter__(self) -> Self:
        self._home.refuse_root()
        self._home.create()
        pin_before = _pin_on_disk(self._home.config)
        with _explained(), ExitStack() as locks:
            descriptor = os.open(self._home.build_lock, os.O_RDWR | os.O_CREAT, 0o600)
            locks.callback(os.close, descriptor)
            self._job.lock(descriptor, "Waiting for another ds4ctl command to finish its fetch or build")
            self._store.tidy()
            if self._keep_awake:
                locks.enter_context(staying_awake(Awake.ALWAYS))
            self._locks = locks.pop_all()
        # The command that we waited for may have moved the pin.
        if self._source.mode == "pinned" and (pin := _pin_on_disk(self._home.config)) and pin != pin_before:
            self._source = replace(self._source, pin=pin)
        return self

    def __exit__(self, *exception: object) -> None:
        self._locks.close()
        vars(self).pop("_checkout", None)

    def hold_override_at(self, commit: str) -> None:
        """Has a branch or tag in DS4_SUPPORT_PIN mean this commit, wherever it points now."""
        if self._source.mode == "override" and not is_full_commit(self._source.pin or ""):
            self._source = replace(self._source, pin=commit)

    def for_start(self, last_good: Build | None) -> PreparedBuild:
        """What should run now. If that cannot be had, an earlier build, with a warning."""
        if self._source.mode == "dev":
            with _explained():
                return self._dev(rebuild=False)
        if last_good and not last_good.is_runnable:
            last_good = None
        try:
            with _explained():
                return self._frozen() if self._source.mode == "frozen" else self._pinned(last_good)
        except Cancelled:
            raise
        except Failed as error:
            pin = self._source.pin
            commit = pin.lower() if pin and is_full_commit(pin) else None
            # A refusal comes from the checkout, and means that the pin must not advance.
            at_pin = self._builder.find(commit) if commit and not isinstance(error, Refused) else None
            if at_pin:
                return PreparedBuild(
                    at_pin, self._source.mode, commit, f"The checkout is out of step. {error}"
                )
            if last_good:
                return self._fallback(last_good, commit, error)
            raise

    def for_build(self) -> PreparedBuild:
        with _explained():
            if self._source.mode == "dev":
                return self._dev(rebuild=True)
            return self._frozen() if self._source.mode == "frozen" else self._pinned(None)

    def for_pin(self, ref: str) -> PreparedBuild:
        check_name(ref)
        self._require_pinned()
        with _explained():
            return self._repin(self._checkout.upstream.resolve(ref))

    def for_update(self, bad: Mapping[str, str] | None = None) -> PreparedBuild:
        """`bad` gives the reason for each commit that has failed here."""
        self._require_pinned()
        with _explained():
            tip = self._tip()
            if bad and tip in bad:
                raise Refused(
                    f"The tip, {short_commit(tip)}, is marked bad on this node: {bad[tip]}",
                    f"Wait for a newer commit, or try it again with `ds4ctl pin {short_commit(tip)}`.",
                )
            return self._repin(tip)

    def for_rollback(self, build: Build) -> PreparedBuild:
        self._require_pinned()
        prepared = self.for_return_to(build)
        if self._builder.find(build.commit or "") != build:
            warning = "It was built with other [build] settings. Put them back, or the next start rebuilds."
            return replace(prepared, warning=warning)
        return prepared

    def for_return_to(self, build: Build) -> PreparedBuild:
        """Needs no compiler and no network. A checkout that cannot follow is left as it is."""
        prepared = PreparedBuild(build, self._source.mode, build.commit)
        if self._source.mode != "pinned" or not build.commit:
            return prepared
        try:
            with _explained():
                if (head := self._checkout.head()) != build.commit:
                    check_move(self._checkout.git, head, build.commit)
        except Cancelled:
            raise
        except Failed as error:
            return replace(prepared, warning=f"The checkout was left as it is. {error}", writes_pin=True)
        return replace(prepared, moves=True, writes_pin=True)

    @property
    def pin(self) -> str | None:
        return self._source.pin

    def check_update(self) -> UpdateCheck:
        if self._source.mode == "dev":
            self._require_pinned()
        with _explained():
            tip = self._tip()
            pin = self._checkout.upstream.resolve(self._source.pin) if self._source.pin else None
            current = pin or self._checkout.head()
            commits = self._checkout.commits(current, tip) if current else []
            return UpdateCheck(current if self._source.mode == "frozen" else pin, tip, commits)

    def commit_pin(self, prepared: PreparedBuild) -> None:
        """Raises `Refused`, having changed nothing, if the tree has become dirty since it was prepared."""
        if not prepared.commit or not prepared.changes_pin:
            return
        if self._source.mode == "dev":
            self._require_pinned()
        with _explained():
            head = self._checkout.head()
            # The config comes last. Until it is written the old pin rules, and a start moves back to it.
            if prepared.moves:
                self._checkout.move_to(prepared.commit)
            else:
                self._checkout.keep(prepared.commit)
            if prepared.writes_pin:
                self._write_pin(prepared.commit, head)

    def commit_pin_or_warn(self, prepared: PreparedBuild) -> PreparedBuild:
        """For a build that runs whether or not the checkout and the config can follow it."""
        try:
            self.commit_pin(prepared)
        except Failed as error:
            if isinstance(error, Refused):
                with suppress(Failed):
                    self.commit_pin(replace(prepared, moves=False))
            warnings = (prepared.warning, f"Serving the pin, built apart from the checkout. {error}")
            return replace(prepared, warning="\n".join(filter(None, warnings)))
        return prepared

    def _write_pin(self, commit: str, head_before: str | None) -> None:
        try:
            set_setting(self._home.config, "source.pin", commit)
        except (Failed, OSError):
            if head_before:
                with suppress(Failed, OSError):
                    self._checkout.move_to(head_before)
            raise
        self._source = replace(self._source, pin=commit)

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
        _load_config_writer()
        if source.mode == "dev":
            raise Refused(
                f"{source.reason} ds4ctl neither fetches nor moves it.",
                f"Use git there and then `ds4ctl build`, or remove the link {source.checkout}.",
            )
        if source.mode != "pinned":
            raise Refused(
                f"{source.reason} That would overrule a new pin.",
                f"Unset {' and '.join(source.variables)} and try again. "
                "A running daemon keeps the variables that it started with.",
            )

    def _tip(self) -> str:
        try:
            return self._checkout.upstream.resolve(self._source.ref, local_names=False)
        except BadInput as error:
            raise BadInput(error.message, "Set source.ref to the branch to follow.") from error

    def _repin(self, commit: str) -> PreparedBuild:
        if (head := self._checkout.head()) != commit:
            check_move(self._checkout.git, head, commit)
        warning = self._unbuilt_edits() if head == commit else None
        return replace(self._obtain(commit), warning=warning, moves=True, writes_pin=True)

    def _pinned(self, last_good: Build | None) -> PreparedBuild:
        commit, offline = self._resolve_pin()
        head = self._checkout.head()
        moves = True
        try:
            if head != commit:
                check_move(self._checkout.git, head, commit)
            warning = self._unbuilt_edits() if head == commit else None
        except Refused as refusal:
            if last_good and last_good.commit != commit:
                return self._fallback(last_good, commit, refusal)
            moves, warning = False, f"Serving the pin, built apart from the checkout. {refusal}"
        return replace(
            self._obtain(commit),
            warning="\n".join(filter(None, (warning, offline))) or None,
            moves=moves,
            writes_pin=self._source.mode == "pinned" and self._source.pin != commit,
        )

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

    def _dev(self, rebuild: bool) -> PreparedBuild:
        link = self._source.checkout
        tree = Path(os.path.realpath(link))
        if not os.path.isdir(tree):
            problem = "is not a folder" if os.path.exists(tree) else "does not exist"
            raise Failed(
                f"The checkout {link} is a dangling link: {tree} {problem}.",
                "Point the link at a ds4 tree, or remove it and ds4ctl will clone.",
            )
        with locked(tree, self._job):
            if built := rebuild or binary_stamp(tree) is None:
                self._builder.build_in_place(tree)
        commit, subject = self._dev_head(tree)
        build = self._builder.describe_in_place(tree, commit, subject)
        if not build.is_runnable:
            raise Failed(f"{build.binary} is not executable.", "Rebuild it with `ds4ctl build`.")
        return PreparedBuild(build, "dev", commit, built=built)

    def _dev_head(self, tree: Path) -> tuple[str | None, str]:
        """A dev tree need not be a git repository."""
        try:
            head = Checkout(tree, self._source.repo, self._job, self._environ).describe("HEAD")
        except Cancelled:
            raise
        except Failed:
            return None, ""
        return head.commit, head.subject

    def _obtain(self, commit: str, edits: str | None = None) -> PreparedBuild:
        if build := self._builder.find(commit, edits):
            return PreparedBuild(build, self._source.mode, commit)
        git = self._checkout.git
        export = partial(export_edited, git, edits) if edits else partial(export_commit, git, commit)
        build = self._builder.build(Source(commit, self._checkout.describe(commit).subject, edits, export))
        return PreparedBuild(build, self._source.mode, commit, built=True)

    def _unbuilt_edits(self) -> str | None:
        if not (changed := changed_files(self._checkout.git)):
            return None
        return f"The checkout is dirty, and its changes are not in the build:\n{listing(changed)}\n{STAY_PUT}"

    def _fallback(self, build: Build, commit: str | None, error: Failed) -> PreparedBuild:
        warning = f"Serving the last good build, {short_commit(build.commit or build.id)}. {error}"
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


def _load_config_writer() -> None:
    """The pin is written after the switch, when it is too late to find that this library has gone."""
    try:
        importlib.import_module("tomlkit")
    except ImportError as error:
        raise Failed(
            f"ds4ctl has been moved or reinstalled since this process started: {error}.",
            "Run `ds4ctl restart --daemon`, which keeps the server running, and try again.",
        ) from error


def _pin_on_disk(config: Path) -> str | None:
    try:
        pin = parse_toml(decode(read_file(config), config).text, config)["source"]["pin"]
    except (BadInput, KeyError, TypeError):
        return None
    return pin if isinstance(pin, str) else None
