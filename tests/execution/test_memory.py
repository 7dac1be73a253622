from pathlib import Path

import pytest

from binfeed.core.execution import resources as memory
from binfeed.core.execution.cluster.node_requirements import NO_REQUIREMENTS
from binfeed.core.execution.executor import Executor


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        (
            "0::/job/step",
            {"job/step/memory.max": "max", "job/memory.max": "4096", "memory.max": "8192"},
            4096,
        ),
        ("5:memory:/job", {"memory/job/memory.limit_in_bytes": "2048"}, 2048),
        ("0::/", {"memory.max": "max"}, None),
    ],
)
def test_a_container_s_limit_caps_the_memory(monkeypatch, membership, files, limit):
    for name, text in files.items():
        Path("cgroup", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cgroup", name).write_text(f"{text}\n")
    Path("membership").write_text(f"{membership}\n")
    monkeypatch.setattr(memory, "CGROUP_MOUNT", Path("cgroup"))
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", Path("membership"))
    assert memory.usable_memory() == limit if limit else memory.usable_memory() > 1 << 26
    assert memory.total_memory() == limit if limit else memory.total_memory() >= memory.usable_memory()


def test_fewer_workers_are_started_and_the_user_is_told(monkeypatch, capsys):
    monkeypatch.setattr(memory, "usable_memory", lambda: 16 * 10**9)
    started = []
    Executor(64, None, NO_REQUIREMENTS).map(
        abs,
        range(99),
        print,
        run=lambda *_, workers, collect: started.append(workers),
        worker_bytes=3 * 10**9,
    )
    assert started == [4]
    assert "There is memory for 4 workers, not 64: each may take 3.0 GB." in capsys.readouterr().err
