"""Each client's settings. `launch`, the remedies of findings and the manual all read them from here.

A value may hold $url, $model, $ctx, $output (the longest reply), $input (the context less that reply) and
$wait_ms (the longest silence).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from itertools import count

KEY_VARIABLE = "DS4CTL_API_KEY"
# A client needs about this much room between compactions, to hold a summary and read one long file.
_WORKING_TOKENS = 10_000
_LONGEST_REPLY = 16_384


def longest_reply(ctx: int) -> int:
    return min(_LONGEST_REPLY, ctx // 4)


class Purpose(StrEnum):
    """The values are the words of the manual."""

    CONNECT = "Connects"
    CONTEXT = "Compacts before the context is full"
    WAIT = "Waits through a load or a long prefill"
    NO_SIDE_REQUESTS = "Sends no side request that takes the slot"
    NO_LATE_SYSTEM = "Adds no late system message"
    REPLY = "Shares the context between history and reply"
    LEAN = "Leaves out what the server cannot use"


class Channel(StrEnum):
    """How the settings reach the client. In all but variables, a name is a dotted path to a JSON value."""

    VARIABLES = "environment variables"
    FLAGS = "`-c` flags"
    JSON = "JSON in a variable"


@dataclass(frozen=True)
class ClientSetting:
    name: str
    value: str
    purpose: Purpose = Purpose.CONNECT

    @property
    def is_required(self) -> bool:
        """Whether it wins over the user's own value, which was chosen for another server."""
        return self.purpose in (Purpose.CONNECT, Purpose.CONTEXT)


@dataclass(frozen=True)
class Client:
    name: str
    """Its program, and its name in `ds4ctl launch`."""
    title: str
    package: str
    """On npm."""
    version_tried: str
    first_prompt_tokens: int
    """With the V4 vocabulary, in an empty folder."""
    channel: Channel
    settings: tuple[ClientSetting, ...]
    spare_tokens: int = 0
    """What it keeps free besides the room for a reply, and cannot be told not to."""
    json_variable: str = ""
    key_variable: str = KEY_VARIABLE
    args: tuple[str, ...] = ()
    """These come before the user's. They may also hold $folder, the folder of this package."""
    unset: tuple[str, ...] = ()
    """Variables that would send requests, or another provider's key, to the wrong place. `*` is any text."""
    refused: tuple[str, ...] = ()
    """Flags and commands that send prompts elsewhere, whatever the settings say."""
    has_print_flag: bool = False
    """Whether it has a `--print` of its own, which `launch` could take for its own."""
    settings_files: tuple[str, ...] = ()
    """The user's files whose `env` table wins over the environment. `--settings` wins over them."""
    managed_folders: tuple[str, ...] = ()
    """Where an administrator puts the settings that win over `--settings` too."""

    @property
    def smallest_context(self) -> int:
        """Below this, the client compacts too often to get work done, even as `launch` sets it up."""
        return next(ctx for ctx in count(0, 4000) if self.room(ctx) >= _WORKING_TOKENS)

    def room(self, ctx: int) -> int:
        """The tokens that a new conversation can gain before the client compacts it."""
        return ctx - longest_reply(ctx) - self.spare_tokens - self.first_prompt_tokens

    def unsets(self, variable: str) -> bool:
        return any(fnmatchcase(variable, pattern) for pattern in self.unset)

    def to_unset(self, present: Iterable[str]) -> list[str]:
        return sorted({name for name in (*self.unset, *present) if "*" not in name and self.unsets(name)})


CLAUDE = Client(
    name="claude",
    title="Claude Code",
    package="@anthropic-ai/claude-code",
    version_tried="2.1.358",
    first_prompt_tokens=12_850,
    spare_tokens=13_000,
    channel=Channel.VARIABLES,
    key_variable="ANTHROPIC_AUTH_TOKEN",
    unset=(
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_UNIX_SOCKET",
        "CLAUDE_CODE_USE_*",
        # The known providers are named too, since a settings file that ds4ctl cannot read may choose one.
        *(f"CLAUDE_CODE_USE_{name}" for name in ("BEDROCK", "FOUNDRY", "GATEWAY", "MANTLE", "VERTEX")),
        *(f"CLAUDE_CODE_USE_ANTHROPIC_{name}" for name in ("AWS", "GOOGLE_CLOUD")),
    ),
    refused=("--cloud", "--environment", "--remote", "--remote-control", "remote-control", "ultrareview"),
    has_print_flag=True,
    managed_folders=("/etc/claude-code", "/Library/Application Support/ClaudeCode"),
    settings_files=(
        "$folder/settings.json",
        "$home/.claude.json",
        ".claude/settings.json",
        ".claude/settings.local.json",
    ),
    settings=(
        ClientSetting("ANTHROPIC_BASE_URL", "$url"),
        ClientSetting("ANTHROPIC_MODEL", "$model"),
        ClientSetting("ANTHROPIC_DEFAULT_HAIKU_MODEL", "$model"),
        ClientSetting("ANTHROPIC_DEFAULT_SONNET_MODEL", "$model"),
        ClientSetting("ANTHROPIC_DEFAULT_OPUS_MODEL", "$model"),
        ClientSetting("CLAUDE_CODE_SUBAGENT_MODEL", "$model"),
        ClientSetting("CLAUDE_CODE_MAX_CONTEXT_TOKENS", "$ctx", Purpose.CONTEXT),
        ClientSetting("CLAUDE_CODE_MAX_OUTPUT_TOKENS", "$output", Purpose.REPLY),
        ClientSetting("CLAUDE_CODE_MODEL_CAPABILITIES", "$model=-mid_conv_system", Purpose.NO_LATE_SYSTEM),
        ClientSetting("CLAUDE_CODE_DISABLE_TERMINAL_TITLE", "1", Purpose.NO_SIDE_REQUESTS),
        ClientSetting("CLAUDE_CODE_ENABLE_AWAY_SUMMARY", "0", Purpose.NO_SIDE_REQUESTS),
        ClientSetting("CLAUDE_CODE_DISABLE_AGENT_PROGRESS_SUMMARIES", "1", Purpose.NO_SIDE_REQUESTS),
        ClientSetting("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1", Purpose.LEAN),
        ClientSetting("CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK", "1", Purpose.WAIT),
        ClientSetting("API_TIMEOUT_MS", "$wait_ms", Purpose.WAIT),
        ClientSetting("CLAUDE_STREAM_IDLE_TIMEOUT_MS", "$wait_ms", Purpose.WAIT),
        ClientSetting("CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS", "$wait_ms", Purpose.WAIT),
    ),
)

CODEX = Client(
    name="codex",
    title="Codex",
    package="@openai/codex",
    version_tried="0.177.3",
    first_prompt_tokens=10_596,
    channel=Channel.FLAGS,
    refused=("--cloud", "--remote", "--oss", "--local-provider", "cloud", "remote-control"),
    settings=(
        ClientSetting("model", '"$model"'),
        ClientSetting("model_provider", '"ds4ctl"'),
        ClientSetting("model_providers.ds4ctl.name", '"ds4"'),
        ClientSetting("model_providers.ds4ctl.base_url", '"$url/v1"'),
        ClientSetting("model_providers.ds4ctl.wire_api", '"responses"'),
        ClientSetting("model_providers.ds4ctl.env_key", f'"{KEY_VARIABLE}"'),
        ClientSetting("model_context_window", "$ctx", Purpose.CONTEXT),
        ClientSetting("model_auto_compact_token_limit", "$input", Purpose.REPLY),
        ClientSetting("model_providers.ds4ctl.stream_idle_timeout_ms", "$wait_ms", Purpose.WAIT),
        ClientSetting("web_search", '"disabled"', Purpose.LEAN),
    ),
)

OPENCODE = Client(
    name="opencode",
    title="opencode",
    package="opencode-ai",
    version_tried="1.19.5",
    first_prompt_tokens=7_180,
    channel=Channel.JSON,
    json_variable="OPENCODE_CONFIG_CONTENT",
    refused=("--attach", "--share", "attach"),
    settings=(
        ClientSetting("model", '"ds4ctl/$model"'),
        ClientSetting("small_model", '"ds4ctl/$model"'),
        # An agent's own model wins over `model`, and would send its prompts to another provider.
        ClientSetting("enabled_providers", '["ds4ctl"]'),
        *(
            ClientSetting(f"agent.{agent}.model", '"ds4ctl/$model"')
            for agent in ("build", "plan", "general", "explore", "compaction")
        ),
        ClientSetting("provider.ds4ctl.npm", '"@ai-sdk/openai-compatible"'),
        ClientSetting("provider.ds4ctl.options.baseURL", '"$url/v1"'),
        ClientSetting("provider.ds4ctl.options.apiKey", f'"{{env:{KEY_VARIABLE}}}"'),
        ClientSetting("provider.ds4ctl.models.$model.limit.context", "$ctx", Purpose.CONTEXT),
        ClientSetting("provider.ds4ctl.models.$model.limit.output", "$output", Purpose.CONTEXT),
        ClientSetting("provider.ds4ctl.options.timeout", "false", Purpose.WAIT),
        ClientSetting("provider.ds4ctl.options.headerTimeout", "false", Purpose.WAIT),
        ClientSetting("provider.ds4ctl.options.chunkTimeout", "false", Purpose.WAIT),
        ClientSetting("agent.title.disable", "true", Purpose.NO_SIDE_REQUESTS),
    ),
)

PI = Client(
    name="pi",
    title="pi",
    package="@earendil-works/pi-coding-agent",
    version_tried="1.11.0",
    first_prompt_tokens=1_465,
    channel=Channel.JSON,
    json_variable="DS4CTL_PI_PROVIDER",
    args=("--extension", "$folder/pi_provider.js", "--model", "ds4ctl/$model"),
    refused=("--provider", "--model", "--models"),
    has_print_flag=True,
    settings=(
        ClientSetting("baseUrl", '"$url/v1"'),
        ClientSetting("api", '"openai-completions"'),
        ClientSetting("apiKey", f'"${KEY_VARIABLE}"'),
        ClientSetting("model.id", '"$model"'),
        ClientSetting("model.reasoning", "true"),
        ClientSetting("model.contextWindow", "$ctx", Purpose.CONTEXT),
        ClientSetting("model.maxTokens", "$output", Purpose.CONTEXT),
        ClientSetting("timeoutMs", "$wait_ms", Purpose.WAIT),
    ),
)

CLIENTS = {client.name: client for client in (CLAUDE, CODEX, OPENCODE, PI)}


def clients_without_room(ctx: int) -> list[Client]:
    return [client for client in CLIENTS.values() if ctx < client.smallest_context]


def settings_for(purpose: Purpose) -> str:
    """For a remedy, as in "Claude Code: NAME=1; opencode: name=true"."""
    found = (
        f"{client.title}: {setting.name}={setting.value.replace('$model', 'MODEL')}"
        for client in CLIENTS.values()
        for setting in client.settings
        if setting.purpose == purpose
    )
    return "; ".join(found)
