"""Memory stays within the machine's limits, and does not grow with what waits."""

import subprocess
import sys

import proclimits
import pytest

from dspark import _core
from dspark._loading import machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts of memory")


@pytest.mark.parametrize(
    "queue",
    [
        "stream = pipeline_of(llm).start([1], params); stream.add([Request([1], params)] * 2000)",
        "[llm.engine.add([1], params) for _ in range(300)]",
    ],
)
def test_waiting_requests_share_their_long_options(tiny, tmp_path, queue):
    """A copy of the bias for each would take over 100 MB."""
    tiny("llama", vocab_size=49_000, hidden_size=8, num_hidden_layers=1).save_pretrained(tmp_path)
    script = f"""
import dspark, pathlib
from dspark._generation.llm import pipeline_of
from dspark._generation.engine import Request
peak = lambda: int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
llm = dspark.LLM({str(tmp_path)!r}, drafter=None)
params = dspark.SamplingParams(logit_bias=dict.fromkeys(range(49_000), 1.0), stop_token_ids=range(9_000))
before = peak()
{queue}
print(llm.engine.usage()["waiting"], peak() - before)
"""
    waiting, growth_kb = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert waiting >= 300 and growth_kb < 20_000


@pytest.mark.parametrize(
    ("mount", "membership", "files"),
    [
        ("cgroup cgroup rw,memory", "4:memory:", ["memory.limit_in_bytes", "memory.usage_in_bytes", 2**63 - 4096]),
        ("cgroup2 cgroup2 rw", "0::", ["memory.max", "memory.current", "max"]),
    ],
    ids=["v1", "v2"],
)
def test_the_default_kv_cache_respects_the_limit_of_an_outer_cgroup(tmp_path, monkeypatch, mount, membership, files):
    (limit, usage, unlimited), root = files, tmp_path / "cgroup"
    (root / "pod" / "container").mkdir(parents=True)
    for group, value in {"": unlimited, "pod": 2 << 30, "pod/container": unlimited}.items():
        contents = {
            limit: value,
            usage: 0,
            "cgroup.controllers": "memory",
            "memory.stat": "inactive_file 0\ntotal_inactive_file 0",
        }
        for name, content in contents.items():
            (root / group / name).write_text(f"{content}\n")
    mocked = {"CGROUP": f"{membership}/pod/container\n", "MOUNTINFO": f"30 20 0:26 / {root} rw - {mount}\n"}
    for name, content in mocked.items():
        (tmp_path / name).write_text(content)
        monkeypatch.setattr(f"proclimits._cgroup._PROC_SELF_{name}", tmp_path / name)
    proclimits.clear_cache()
    try:
        assert machine.kv_cache_bytes(_core.Device("cpu", "auto", 1)) == 512 << 20
    finally:
        proclimits.clear_cache()
