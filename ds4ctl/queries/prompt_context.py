"""The server that a `prompt` command speaks of: this node's, with whatever the options replace."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ds4ctl.build.history import BuildHistory
from ds4ctl.build.store import Build
from ds4ctl.config.load import load_config
from ds4ctl.ds4.flags import DEFAULT_MIN_TOKENS, ServerFlags
from ds4ctl.errors import BadInput, Failed
from ds4ctl.home import Home
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.ledger.speeds import Speeds
from ds4ctl.prompt.checkpoint_texts import read_template
from ds4ctl.prompt.matching import Checkpoint, Rules
from ds4ctl.prompt.template import Template, from_source
from ds4ctl.prompt.tokenizer import Tokenizer
from ds4ctl.prompt.vocabulary import read_vocabulary
from ds4ctl.queries.cache import list_cache
from ds4ctl.server.launch import configured_flags
from ds4ctl.server.state_file import SavedState, build_that_would_run

_SAMPLED_REQUESTS = 500


class PromptContext:
    """Each fact is looked up when first asked for."""

    def __init__(
        self, home: Home, model: Path | None, directory: Path | None = None, ctx: int | None = None
    ) -> None:
        self._home = home
        self._model = model
        self._directory = directory
        self._ctx = ctx

    @cached_property
    def model(self) -> Path:
        if self._model:
            return self._model
        if not self._flags:
            raise BadInput(
                f"There is no config at {self._home.config}, so no model to take the vocabulary from.",
                "Name the model with --model GGUF.",
            )
        return self._flags.model

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(read_vocabulary(self.model), self._from_source.aliases)

    @property
    def ctx(self) -> int | None:
        return self._ctx or (self._flags.ctx if self._flags else None)

    @property
    def rules(self) -> Rules:
        least = self._flags.min_tokens if self._flags else DEFAULT_MIN_TOKENS
        return Rules(self.ctx, least, self.tokenizer.model_ids)

    @cached_property
    def cache(self) -> tuple[Path, list[Checkpoint]] | None:
        """The directory and its checkpoints, the last stored first."""
        try:
            found = list_cache(self._home, self._directory)
        except Failed:
            if self._directory:
                raise
            return None
        files = sorted((f for f in found.files if f.valid), key=lambda file: -(file.created_at or 0))
        return Path(found.dir), [Checkpoint.from_listing(file) for file in files]

    @cached_property
    def template(self) -> Template:
        """Someone else's directory may be another build's, so its texts come before our source."""
        if self._from_source.preamble and self._from_source.effort and not self._directory:
            return self._from_source
        stored = read_template(*self.cache) if self.cache else Template()
        if self._directory and stored.preamble != self._from_source.preamble:
            return stored.filled_from(self._from_source)
        return self._from_source.filled_from(stored)

    @property
    def prefill_speed(self) -> float | None:
        """Tokens a second, by this build or else by the one that it replaced."""
        if self._build:
            before = BuildHistory.read(self._home.build_history).replaced.get(self._build.id, self._build.id)
            with suppress(Failed), open_ledger(self._home.database) as ledger:
                for build in (self._build.id, before):
                    if speed := Speeds(ledger.requests_of(build, _SAMPLED_REQUESTS)).typical("prefill"):
                        return speed
        return None

    @cached_property
    def _saved(self) -> SavedState:
        return SavedState.load(self._home.record)

    @cached_property
    def _build(self) -> Build | None:
        return build_that_would_run(self._home, self._saved)

    @cached_property
    def _flags(self) -> ServerFlags | None:
        """Those of the running server, or else those that the next start would have."""
        if self._saved.launch and self._saved.run:
            return self._saved.launch.flags
        if not self._home.config.exists():
            return None
        try:
            config = load_config(self._home.config)
        except BadInput:
            if self._model:
                return None  # With the model named, a command needs no config.
            raise
        return configured_flags(config, self._build.dir if self._build else Path.cwd())

    @cached_property
    def _from_source(self) -> Template:
        # ds4's download script leaves the model in the checkout, or in a folder just inside it.
        trees = [self._build.dir] if self._build else self.model.absolute().parents[:2]
        return next((found for tree in trees if (found := from_source(tree)).preamble), Template())
