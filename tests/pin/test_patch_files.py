"""Patch files as people save them, and files that are no patch."""

import os
import random
from email.message import EmailMessage

import pytest

from ds4ctl.errors import BadInput, Failed
from ds4ctl.job import Job
from ds4ctl.pin.git import Git
from ds4ctl.pin.patches.applying import apply_in_order
from ds4ctl.pin.patches.from_file import LARGEST_FILE, patch_from_file
from ds4ctl.pin.patches.tree import PatchedTree
from tests.support.patches import patch_file, source
from tests.support.repos import commit, git, head, make_repo

HUNK = "@@ -4,3 +4,3 @@\n line 4\n-line 5\n+café\n line 6\n"
DIFF = f"diff --git a/ds4.c b/ds4.c\n--- a/ds4.c\n+++ b/ds4.c\n{HUNK}"
NEW_FILE = "--- /dev/null\n+++ {}\n@@ -0,0 +1 @@\n+x\n"
NO_NEWLINE = "\\ No newline at end of file\n"
LINK = "diff --git a/l b/l\nnew file mode 120000\n" + NEW_FILE.format("b/l").replace("+x", "+{}") + NO_NEWLINE


def mail(encoding, attached=False):
    message = EmailMessage()
    message["Subject"] = "[PATCH v2] Serve a café"
    message.set_content("Here it is.\n" if attached else f"---\n{DIFF}-- \nMe\n", cte=encoding)
    if attached:
        message.add_alternative(f"<pre>\n{DIFF}</pre>", subtype="html")
        message.add_attachment(DIFF.encode(), "application", "octet-stream", filename="fix.patch")
    return bytes(message).replace(b"\n", b"\r\n")


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    return make_repo(tmp_path_factory.mktemp("patches") / "repo", {"ds4.c": source(), "metal/a": "a\n"})


def tree_of(repo):
    return PatchedTree(Git(repo, Job(), os.environ), head(repo))


@pytest.mark.parametrize(
    "data",
    [
        DIFF.replace("\n", "\r\n"),
        DIFF.replace("\n", "\r\n").encode("utf-16"),
        DIFF.encode("utf-8-sig"),
        DIFF.rstrip("\n"),
        DIFF.replace(" a/", " ").replace(" b/", " "),
        f"--- ds4.c.orig\t2026-05-01 10:00:00\n+++ ds4.c\t2026-05-01 10:01:00\n{HUNK}",
        f"Try this:\n\n```diff\n{DIFF}```\nThanks\n",
        "".join(f"\x1b[1m{line}\x1b[m\n" for line in DIFF.splitlines()),
    ],
    ids=["crlf", "powershell", "bom", "no-last-newline", "no-prefix", "diff-u", "comment", "colour"],
)
def test_a_file_as_people_save_it_is_the_same_patch(repo, data):
    (change,) = patch_from_file(patch_file(data), tree_of(repo)).files.values()
    assert change.after.data.decode() == source(l5="café")


@pytest.mark.parametrize("form", [("8bit",), ("quoted-printable",), ("base64",), ("7bit", True)])
def test_a_saved_mail_is_decoded(repo, form):
    patch = patch_from_file(patch_file(b"From me Mon Sep 17 00:00:00 2001\r\n" + mail(*form)), tree_of(repo))
    assert (patch.subject, patch.files["ds4.c"].after.data.decode()) == ("Serve a café", source(l5="café"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "not a patch"),
        ("<html><body>Not found</body></html>", "not a patch"),
        (bytes(range(256)), "not a patch"),
        (DIFF[:-16], "not a whole patch"),
        (NEW_FILE.format("b/../x"), "outside the source tree"),
        (NEW_FILE.format("/tmp/x"), "outside the source tree"),
        (NEW_FILE.format("b/.git/config"), "outside the source tree"),
        (NEW_FILE.format('"b/\\056\\056/x"'), "outside the source tree"),
        ("diff --git a/ds4.c b/x\nrename from ds4.c\nrename to ../x\n", "outside the source tree"),
        (LINK.format("../x"), "outside the source tree"),
        (LINK.format("/etc"), "outside the source tree"),
        (LINK.format("metal") + NEW_FILE.format("b/l/x"), "outside the source tree"),
        (DIFF.ljust(LARGEST_FILE + 1), "16 MiB"),
        (f"<!DOCTYPE html>\n<pre>\n{DIFF.replace('café', 'a &lt; b')}</pre>", "web page"),
        (NEW_FILE.format("b/x") + "+added by hand\n", "line 5 is past the count"),
        ("--- a/ds4.c\n+++ b/ds4.c\n@@ -5,0 +6 @@\n+after the fifth\n", "no context"),
        ("--- " + "x" * 2_000_000, "not a patch"),
        (f"From {'x 1:11 ' * 200_000}\nContent-Transfer-Encoding: base64\n\n", "not a patch"),
        ("Content-Type: multipart/mixed; boundary=b\n\n" + "--b\n\n" * 2_000_000, "not a patch"),
        ((b"From me Mon Sep 17 00:00:00 2001\n" + mail("base64")) * 201, "200 mails"),
        (DIFF.replace("-line 5\n+café", "-café\n+line 5"), "wrong way round"),
        ("--- a/ds4.c\n+++ b/ds4.c\n@@ -4,2 +4,3 @@\n line 4\n+line 5\n line 6\n", "wrong way round"),
    ],
    ids=range(22),
)
def test_refusals_name_their_cause(repo, data, cause):
    with pytest.raises(BadInput, match=cause):
        patch_from_file(patch_file(data), tree_of(repo))


@pytest.mark.slow
def test_a_series_with_a_binary_file_is_merged_three_way_and_known_once_upstream_has_it(tmp_path):
    repo = make_repo(tmp_path / "repo", {"ds4.c": source()})
    start = head(repo)
    commit(repo, "Fix the fifth", {"ds4.c": source(l5="draft"), "logo": "\0\1"})
    commit(repo, "Mend the fix", {"ds4.c": source(l5="fix")})
    series = patch_file(git(repo, "format-patch", "--stdout", start) + "\n")
    merged = tree_of(repo)
    assert apply_in_order(merged, [patch_from_file(series, merged)])[0].state == "merged"

    git(repo, "reset", "-q", "--hard", start)
    commit(repo, "Change the patch's context", {"ds4.c": source(l7="near")})
    tree = tree_of(repo)
    assert apply_in_order(tree, [patch_from_file(series, tree)])[0].subject == "Fix the fifth"
    assert {name: file.data.decode() for name, file in tree.changed.items()} == {
        "ds4.c": source(l5="fix", l7="near"),
        "logo": "\0\1",
    }

    commit(repo, "Change its line", {"ds4.c": source(l5="other")})
    with pytest.raises(Failed, match=r"fix\.patch conflicts with \w+ in ds4\.c"):
        patch_from_file(series, tree_of(repo))


@pytest.mark.slow
def test_a_damaged_file_is_a_patch_or_an_explained_error(repo):
    generator = random.Random(1)
    outcomes = set()
    for _ in range(15):
        data = bytearray(DIFF.encode())
        data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            outcomes.add(bool(patch_from_file(patch_file(bytes(data)), tree_of(repo)).files))
        except Failed as error:
            assert "fix.patch" in error.message and error.hint
            outcomes.add(False)
    assert outcomes == {True, False}
