"""score, on outputs in each tool's form."""

import hashlib
import shlex
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binomtest

from binfeed.batches.format import Record
from binfeed.verdict.run_folder import read_run
from tests.support.images import class_folders
from tests.support.outside import FORMS, trtexec_json, write_outputs, write_summary
from tests.support.runs import figure_of
from tests.support.sets import write, write_arrays

SCORES = np.random.default_rng(0).standard_normal((45, 8)).round(2).astype(np.float32)
LABELS = np.where(np.arange(45) % 5, SCORES.argmax(1), SCORES.argmin(1))  # top-1 is 80%
NAMES = tuple("abcdefgh")


@pytest.fixture
def score(run):
    def call(*flags, outputs="result", ok=True):
        result = run("score", outputs, "--batches", "set", "-o", "run", *flags, ok=ok)
        assert Path("run").exists() == ok
        return result.stderr

    return call


def make_set(labels=LABELS, count=45, shape=(1,), **settings):
    data = np.ones((count if labels is None else len(labels), *shape), np.float32)
    write_arrays(Path("set"), data, labels, **{"class_names": NAMES} | settings)


def stored(expected=SCORES, atol=0):
    saved = read_run(Path("run"))
    (outputs,) = saved.outputs.values()
    np.testing.assert_allclose(outputs, expected, atol=atol, rtol=0)
    return saved.run


def fault_lines(stderr):
    return dict(line.strip().split(None, 1) for line in stderr.splitlines() if line.startswith("  "))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_resnet18_scores_exactly_as_bench_did(run, resnet18, form):
    benched = read_run(resnet18.run)
    (scores,) = benched.outputs.values()
    write_outputs("result", resnet18.batches, np.array(scores), form)
    result = run("score", "result", "--batches", resnet18.batches, "-o", "run")
    scored = read_run(Path("run"))
    for name in ("batch_size", "figures"):
        assert getattr(scored.run.results[0], name) == getattr(benched.run.results[0], name)
    assert figure_of(scored.run.results[0]) > 0.5
    assert np.array_equal(scored.outputs[16].argmax(1), scores.argmax(1))
    assert (scored.sources, scored.run.backend) == (benched.sources, form.split()[0])
    assert "Warning" not in result.stderr


@pytest.mark.parametrize("tail", ["pad", "short"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_read_by_name_from_metadata_alone(score, form, tail):
    make_set(tail=tail)
    folder = write_outputs("result", "set", SCORES, form, padding=np.nan)
    for batch in Path("set").glob("*.bin"):
        batch.unlink()
    for name in ("run.log", "log.txt", ".DS_Store", "._test_0_0.bin", "sumary.json"):
        (folder / name).write_text("2024 [INFO] done\n")
    assert "Ignored 3 other files" in score()
    (row,) = stored().results
    assert (row.samples, figure_of(row), row.throughput) == (45, 0.8, None)
    assert list(row.figures["top1"].interval) == pytest.approx(
        list(binomtest(36, 45).proportion_ci(method="wilson"))
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: f"# logits\n\n{text.replace(' ', chr(9))}".strip().encode("utf-8-sig"),
        lambda text: text.replace("\n", "").encode(),
        lambda text: "\n".join(text.split()).encode(),
    ],
)
def test_text_as_it_arrives(score, change):
    make_set()
    for path in write_outputs("result", "set", SCORES, "msame text").iterdir():
        path.write_bytes(change(path.read_text()))
    score()
    stored()


@pytest.mark.parametrize("form", FORMS)
def test_every_fault_is_named_at_once(score, form):
    make_set()
    scores = SCORES.copy()
    scores[21, 3], scores[26, 0] = np.nan, -np.inf
    folder = write_outputs("result", "set", scores, form)
    path = {number: folder / FORMS[form][1].format(f"test_{number}") for number in range(13)}
    path[2].rename(path[12])
    path[0].write_bytes(path[0].read_bytes()[: path[0].stat().st_size // 2])
    path[7].write_bytes(b"")
    FORMS[form][2](path[8], SCORES[:5])
    faults = fault_lines(score(ok=False))
    assert {name: reason.split()[0].strip(":,") for name, reason in faults.items()} == {
        "test_2.bin": "missing",
        path[12].name: "extra",
        path[0].name: "short",
        path[7].name: "short",
        path[8].name: "too",
        path[5].name: "NaN",
        path[6].name: "NaN",
    }
    assert faults[path[5].name].endswith("scores of 21")


def test_a_word_among_the_numbers_is_located(score):
    make_set()
    (write_outputs("result", "set", SCORES, "msame text") / "test_1_output_0.txt").write_text("1 2\n0,5 1\n")
    assert "line 2 has '0,5'" in fault_lines(score(ok=False))["test_1_output_0.txt"]


def test_several_runs_are_named_and_none_is_picked(score):
    make_set()
    folder = write_outputs("result", "set", SCORES, "msame bin")
    Path("result/20240131_101500").mkdir()
    assert "  20240131_093000\n  20240131_101500\n" in score(ok=False)
    score(outputs=folder)


def test_two_kinds_in_a_folder_are_refused(score):
    make_set()
    write_outputs("result", "set", SCORES, "msame bin")
    write_outputs("result", "set", -SCORES, "msame text")
    assert "more than one kind" in score(ok=False)


def test_inputs_are_never_taken_for_outputs(score):
    make_set(shape=(8,))
    assert "no output for the set" in score(outputs="set", ok=False)


def test_one_of_several_numbered_outputs_is_picked(score):
    make_set()
    for path in list(write_outputs("result", "set", SCORES, "ais_bench npy").iterdir()):
        path.rename(path.with_name(path.name.replace("_0.npy", "_1.npy")))
    write_outputs("result", "set", -SCORES, "ais_bench npy")
    assert "outputs 0, 1" in score("--output-name", 2, ok=False)
    score("--output-name", 1)
    stored()


def test_one_of_trtexec_s_outputs_is_picked(score):
    make_set(batch_size=45)
    Path("out.json").write_text(trtexec_json(features=-SCORES, logits=SCORES[..., None, None]))
    assert "outputs features, logits" in score("--output-name", "y", outputs="out.json", ok=False)
    score("--output-name", "logits", outputs="out.json")
    stored()


@pytest.mark.parametrize(
    ("dtype", "class_names", "labels", "flags"),
    [
        ("float16", NAMES, LABELS, ()),
        ("float16", (), LABELS, ()),  # four float32 could not hold label 7
        ("float32", (), LABELS, ("--dtype", "float32")),
        ("float32", (), LABELS, ("--classes", 8)),
        ("float16", (), None, ("--dtype", "float16")),
        ("float64", NAMES, LABELS, ("--dtype", "float64")),
    ],
)
def test_a_raw_type_is_asked_for_only_when_it_is_open(score, dtype, class_names, labels, flags):
    make_set(labels, class_names=class_names)
    write_outputs("result", "set", SCORES.astype(dtype), "ais_bench bin")
    if flags:
        assert "--dtype" in score(ok=False)
    score(*flags)
    assert (stored(SCORES.astype(dtype)).no_accuracy_reason is None) == (labels is not None)


def test_a_lone_batch_that_may_be_padded_needs_the_class_count(score):
    make_set(LABELS[:2] % 4, class_names=(), tail="short")
    write_outputs("result", "set", SCORES, "msame bin")
    assert "4 x float32 or 8 x float32" in score("--dtype", "float32", ok=False)
    score("--dtype", "float32", "--classes", 8)
    stored(SCORES[:2])


def test_a_background_class_is_allowed_for(score):
    make_set([0, 999, 5], class_names=tuple(map(str, range(1000))))
    write_outputs("result", "set", np.eye(1001, dtype=np.float16)[[1, 1000, 0]], "msame bin")
    assert "background class" in score()
    run = read_run(Path("run")).run
    assert (run.label_offset, figure_of(run.results[0])) == (1, 2 / 3)


@pytest.mark.parametrize(
    "rows", [SCORES, np.asfortranarray(SCORES), np.resize(SCORES, (12, 4, 8)).astype(">f4")]
)
def test_one_array_for_the_whole_set(score, rows):
    make_set()
    np.save("all.npy", rows)
    score(outputs="all.npy")
    stored()


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (SCORES[:44], "short"),
        (np.tile(SCORES, (2, 1)), "too long"),
        (SCORES.astype(object), "not a .npy array of numbers"),
    ],
)
def test_a_whole_array_of_anything_else_is_refused(score, rows, reason):
    make_set()
    np.save("all.npy", rows)
    assert reason in fault_lines(score(outputs="all.npy", ok=False))["all.npy"]


@pytest.mark.parametrize("name", ["{}.v2.rgb8.txt", "{}.v2.JPEG.txt", "{}.v2_output_0.txt", "{}_0.txt"])
def test_a_file_a_sample_against_an_ordinary_set(score, name):
    records = [
        Record(f"{NAMES[label]}/im{row}.v2.JPEG", int(label), 0, 0) for row, label in enumerate(LABELS)
    ]
    write(Path("set"), records, class_names=NAMES)
    Path("result").mkdir()
    for row, scores in enumerate(SCORES):
        np.savetxt(Path("result", name.format(f"im{row}")), scores)
    assert "named after the samples" in score()
    stored()


def test_a_name_that_fits_two_samples_is_refused(score):
    write(Path("set"), [Record("a/1.jpg", 0, 0, 0), Record("b/1.jpg", 1, 0, 0)])
    Path("result").mkdir()
    np.savetxt("result/1.rgb8.txt", [1, 0])
    assert "any of a/1.jpg, b/1.jpg" in score(ok=False)
    Path("result/1.rgb8.txt").rename("result/a_1.rgb8.txt")
    np.savetxt("result/b_1.rgb8.txt", [0, 1])
    score()
    stored(np.eye(2))


def test_ck_s_results_against_its_layout(run, score):
    class_folders(Path("photos"), {"cat": 2, "dog": 1})
    run("preprocess-images", "photos", "-o", "set", "--recipe", "ck-resnet", "--format", "ck")
    Path("result").mkdir()
    labels = [int(line.split()[1]) for line in Path("set/val.txt").read_text().splitlines()]
    scores = np.eye(max(labels) + 1)[labels]
    for name, row in zip(Path("set/image_list.txt").read_text().split(), scores, strict=True):
        np.savetxt(f"result/{name}.txt", row)
    assert score() == ""
    scored = stored(scores)
    assert (scored.backend, figure_of(scored.results[0])) == ("ck", 1)


@pytest.mark.parametrize("form", ["msame text", "ais_bench text", "ais_bench bin", "ais_bench npy"])
def test_a_video_s_views_are_averaged_under_the_old_names(score, form):
    views = SCORES.reshape(15, 3, 8)
    expected = softmax(views, 2).mean(1)
    labels = expected.argmax(1)
    recipe = {"kind": "video", "average_clips": "prob"}
    make_set(labels, shape=(3, 1), batch_size=2, tail="short", class_names=(), recipe=recipe)
    folder = write_outputs("result", "set", views, form)
    for number in range(8):
        old = f"bin{2 * number}-{2 * number + 1}_{'_'.join(map(str, labels[2 * number :][:2]))}"
        (folder / FORMS[form][1].format(f"test_{number}")).rename(folder / FORMS[form][1].format(old))
    flags = ["--classes", 8] * form.endswith("bin")
    if flags:
        assert "--classes" in score(ok=False)
    assert "softmax of its 3 views" in score(*flags)
    assert figure_of(stored(expected, 1e-6).results[0]) == 1


@pytest.mark.parametrize(("stated", "batch_size"), [(4, 4), (16, 16), (1, 4)])
def test_ais_bench_s_timings_are_kept_and_labelled(score, stated, batch_size):
    make_set()
    write_summary(write_outputs("result", "set", SCORES, "ais_bench bin"), [1.5, 2, 2, 2, 2.5], stated)
    assert ("own throughput" in score()) == (stated == 1)
    run = stored()
    (row,) = run.results
    assert (row.batch_size, row.throughput, row.latency_ms.p50) == (batch_size, 500 * batch_size, 2)
    assert "NPU compute times" in run.notes[0]


def test_a_damaged_summary_costs_only_the_timings(score):
    make_set()
    Path(f"{write_outputs('result', 'set', SCORES, 'ais_bench bin')}_summary.json").write_text('{"files')
    assert "no timings" in score()
    assert stored().results[0].latency_ms is None


@pytest.mark.parametrize("form", ["msame text", "ais_bench text"])
def test_text_cut_within_its_last_number_is_short(score, form):
    make_set()
    (file,) = write_outputs("result", "set", SCORES + 0.001, form).glob("test_1_*")
    file.write_text(file.read_text()[:-3])
    assert f"{file.name}  short: it ends within a number" in score(ok=False)


def test_few_timings_do_not_point_to_an_option_of_bench(run):
    make_set()
    write_summary(write_outputs("result", "set", SCORES, "ais_bench bin"), [2.0] * 3, 4)
    said = run("score", "result", "--batches", "set", "-o", "run").stdout
    assert "p90 needs" in said
    assert "--time-budget" not in said + Path("run/report.md").read_text()


def test_the_report_names_model_and_device_and_its_command_repeats_it(run, score):
    make_set()
    write_outputs("result", "set", SCORES, "msame bin")
    Path("net.om").write_bytes(b"weights")
    score("--model", "net.om", "--device", "Ascend 310P3", "--precision", "fp16")
    first = stored()
    assert first.model.sha256 == hashlib.sha256(b"weights").hexdigest()
    shutil.rmtree("run")
    Path("result/20250101_000000").mkdir()
    assert "msame on Ascend 310P3, fp16" in run(*shlex.split(first.command)[1:]).stdout
    assert stored().results == first.results


def test_outputs_joined_in_string_order_are_diagnosed_and_not_mended(score):
    labels = np.arange(206) % 7
    make_set(labels)
    batches = np.resize(np.eye(8, dtype=np.float32)[labels], (52, 4, 8))
    np.save("all.npy", batches[sorted(range(52), key=str)])
    said = score(outputs="all.npy")
    assert all(
        words in said for words in ("would be 100.00%", "batch files were taken in plain string order")
    )
    assert figure_of(read_run(Path("run")).run.results[0]) is None


def test_the_scores_are_never_all_in_memory(score, monkeypatch):
    monkeypatch.setattr("binfeed.core.arrays._CHUNK_VALUES", 1 << 16)
    scores = np.random.default_rng(0).random((400, 10_000), np.float32)
    make_set(scores.argmax(1), batch_size=20, class_names=())
    np.save("all.npy", scores)
    score(outputs="all.npy")
    tracemalloc.start()
    score(outputs="all.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scores.nbytes / 4
