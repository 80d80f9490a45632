"""`fleet` and `fleet update`."""

import asyncio

import click

from ds4ctl.cli import completers
from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import note, print_json, print_table, say
from ds4ctl.config.load import load_nodes
from ds4ctl.config.settings import NodeSettings
from ds4ctl.errors import BadInput, from_exit_code
from ds4ctl.fleet.node_status import differing_pins
from ds4ctl.fleet.peers import LOCAL, ds4_peers, find_peer, local_peer
from ds4ctl.fleet.poll import ANSWER_SECONDS, ask_fleet
from ds4ctl.fleet.rollout import Rollout, refuse_half_a_pair
from ds4ctl.text import one_line
from ds4ctl.units import short_commit


@click.group(invoke_without_command=True)
@json_option
@home_option
@click.pass_context
def fleet(context: click.Context, as_json: bool) -> None:
    """Show every node's state, pin, cache and findings.

    The other nodes are the [nodes.NAME] sections of the config. This one is `local`. On a machine that runs
    no node, the config needs nothing else.

    \b
    Example:
      ds4ctl config set nodes.spark.ssh me@spark
      ds4ctl fleet
    """
    if context.invoked_subcommand:
        return
    home = current_home()
    nodes, has_local = load_nodes(home.config)
    node_statuses = asyncio.run(ask_fleet(home, {LOCAL: NodeSettings(), **nodes} if has_local else nodes))
    if as_json:
        print_json([node_status.to_json() for node_status in node_statuses])
        return
    rows = ((s.name, s.state, s.pin, s.cache, s.hit_rate, s.findings) for s in node_statuses)
    print_table(("NODE", "STATE", "PIN", "CACHE", "HIT RATE", "FINDINGS"), rows, right=("HIT RATE",))
    remarks = [f"{s.name}: {line}" for s in node_statuses if s.error for line in str(s.error).splitlines()]
    if difference := differing_pins(node_statuses):
        remarks.append(f"{difference} `ds4ctl fleet update` moves them to one commit.")
    if not nodes:
        remarks.append("There are no other nodes. To add one: `ds4ctl config set nodes.NAME.ssh me@host`.")
    if remarks:
        say("\n".join(["", *map(one_line, remarks)]))


@fleet.command()
@click.argument("ref", required=False)
@click.option("--now", is_flag=True, help="Switch without waiting for each server to be idle.")
@click.option(
    "--skip",
    multiple=True,
    shell_complete=completers.nodes,
    metavar="NAME",
    help="Leave this node as it is. May be repeated.",
)
@json_option
@home_option
@click.pass_context
def update(context: click.Context, ref: str | None, now: bool, skip: tuple[str, ...], as_json: bool) -> None:
    """Move every ds4 node to one commit, one at a time, and stop at the first failure.

    This node goes first, and then the others in the config's order. The first one resolves REF, or
    else the tip of its source.ref. The two machines of one server move only together, and while stopped.

    \b
    Example:
      ds4ctl fleet update
      ds4ctl fleet update pr/159 --skip local
    """
    home = current_home()
    nodes, has_local = load_nodes(home.config)
    skipped = {name if name == LOCAL else find_peer(nodes, name).name for name in skip}
    everyone = [local_peer(home), *ds4_peers(nodes)] if has_local else ds4_peers(nodes)
    peers = [peer for peer in everyone if peer.name not in skipped]
    if not peers:
        raise BadInput("Every node is skipped.", "Leave out a --skip.")
    asyncio.run(refuse_half_a_pair(peers))
    rollout = Rollout(peers, ref, now)
    try:
        asyncio.run(rollout.run(lambda name, line: note(f"{name}: {line}")))
    finally:
        asyncio.run(rollout.find_other_pins(ANSWER_SECONDS))
        _show(rollout, as_json or bool(context.parent and context.parent.params["as_json"]))
    for step in rollout.steps:
        if error := step.error:
            onward = rollout.commit and (
                f"Run `ds4ctl fleet update {short_commit(rollout.commit)}` when that is put right, "
                f"or add `--skip {step.peer.name}`."
            )
            hint = "\n".join(filter(None, (error.hint, onward)))
            raise from_exit_code(error.exit_code, f"Stopped at {step.peer.name}: {error.message}", hint)


def _show(rollout: Rollout, as_json: bool) -> None:
    if as_json:
        print_json({"commit": rollout.commit, "nodes": [step.to_json() for step in rollout.steps]})
        return
    rows = (
        (step.peer.name, short_commit(step.pin) if step.pin else "n/a", step.outcome)
        for step in rollout.steps
    )
    print_table(("NODE", "PIN", "OUTCOME"), rows)
    if rollout.commit and all(step.outcome in ("serving", "built") for step in rollout.steps):
        say(f"Every node above is at {short_commit(rollout.commit)}.")
