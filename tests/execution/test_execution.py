import os
import threading

import pytest

from binfeed.core.execution import resources
from binfeed.core.execution.resources import cgroup_cpu_quota, usable_cores
from binfeed.core.execution.threads import run_in_threads, stop_if_cancelled


def test_each_unit_is_done_once_and_collected_on_the_calling_thread():
    together = threading.Barrier(3, timeout=60)
    collected = []

    def work(unit):
        together.wait()
        return unit * 2

    run_in_threads(work, range(30), workers=3, collect=lambda n: collected.append((n, threading.get_ident())))
    assert sorted(collected) == [(unit * 2, threading.get_ident()) for unit in range(30)]


def test_no_units_is_no_work_and_no_workers_is_an_error():
    run_in_threads(pytest.fail, [], workers=2, collect=pytest.fail)
    with pytest.raises(ValueError, match="at least 1"):
        run_in_threads(pytest.fail, [1], workers=0, collect=pytest.fail)


@pytest.mark.parametrize("failing", ["work", "collect"])
def test_a_failure_cancels_the_units_in_progress(failing):
    running, unwound = threading.Event(), threading.Event()

    def work(unit):
        if unit == "quick":
            running.wait()
            return 1 / 0 if failing == "work" else 0
        running.set()
        try:
            while True:
                stop_if_cancelled()
        finally:
            unwound.set()

    with pytest.raises(ZeroDivisionError):
        run_in_threads(work, ["endless", "quick"], workers=2, collect=lambda result: 1 / result)
    assert unwound.wait(60)


def test_a_hung_unit_does_not_hold_up_a_failure():
    release = threading.Event()
    with pytest.raises(ZeroDivisionError):
        run_in_threads(lambda unit: release.wait() if unit else 1 / 0, [1, 0], workers=2, collect=pytest.fail)
    release.set()


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/a", {"other/cpu.max": "100000 100000"}, None),
        ("2:cpu:/job", {"cpu/job/cpu.cfs_quota_us": "300000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, 3),
        ("2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 0.5),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("nonsense", {}, None),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quota):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_cpu_quota(tmp_path, tmp_path / "membership") == quota


@pytest.mark.parametrize(("quota", "cores"), [(None, 8), (0.2, 1), (2.5, 3), (64, 8)])
def test_usable_cores_is_the_lesser_of_affinity_and_quota(monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(resources, "cgroup_cpu_quota", lambda *_: quota)
    assert usable_cores() == cores
