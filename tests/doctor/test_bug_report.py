import pytest

from ds4ctl.doctor.bug_report import public_flags, scrub
from tests.support.command import ds4ctl


@pytest.mark.parametrize(
    ("line", "private"),
    [
        ("connect to {}:9000 failed", "bos-mac"),
        ("connect to {} failed", "bos-mac.local"),
        ("connect to {} failed", "192.168.7.21"),
        ("connect to {} failed", "fe80::1c2:3ff:fe44:5"),
        ("fetch with {} failed", "hf_AbCdEfGhIjKlMnOp0123"),
        ("fetch with {} failed", "sk-ant-api03-AbCdEf0123456789"),
        ("failed to create KV cache directory {}: Permission denied", "bo-kv"),
        ("kv cache load failed {}: short read", "bo-diary.kv"),
    ],
)
def test_names_addresses_and_keys_are_scrubbed(line, private):
    assert scrub(line.format(private)) in (line.format("[hidden]"), line.format("[path]"))


@pytest.mark.parametrize(
    "line",
    [
        "0301 09:00:00 ctx=6144..18400:12256 prompt start, done in 49.024s",
        "0301 09:00:00 kv cache load failed abababababab: short read",
        "NVRM: Xid (PCI:000f:01:00): 43, pid=4242, name=ds4-server, channel 0x00000002",
        "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)",
        "ROCm model arena alloc failed for tensor-span:105 (1792.00 MiB chunk): out of memory",
    ],
)
def test_scrubbing_keeps_what_a_maintainer_needs(line):
    assert scrub(line) == line


def test_secrets_are_hidden():
    flags = ["-m", "/home/bo/m.gguf", "--ctx", "9", "--api-key", "12345", "--x=hunter2", "--to", "bo.example"]
    assert public_flags(flags) == "-m m.gguf --ctx 9 --api-key [hidden] [hidden] --to [hidden]"
    assert scrub("https://bo:pw@h/x failed, token=abc, tokens=5 at 3 t/s") == (
        "[hidden] failed, token=[hidden] tokens=5 at 3 t/s"
    )


def test_a_summary_that_quotes_the_server_is_scrubbed():
    log = "ds4: cannot open model '/Users/ada/secret/m.gguf': No such file or directory"
    report = ds4ctl("report", "--markdown", "-", input=log).stdout
    assert "The server did not start: cannot open model [path]" in report
    assert "secret" not in report
