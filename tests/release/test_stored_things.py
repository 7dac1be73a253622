"""What a release stored still opens, resumes, compares and is replaced."""

import json
import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import binfeed
from binfeed.runtime.models.engine import read_sidecar
from binfeed.verdict.run_folder import read_run, run_record

SETS = ["image-set", "ck-set", "video-set"]
FIGURES = ["verdict", "worst_batch_size", "samples", "max_drop", "rows"]


def read_json(path):
    return json.loads(Path(path).read_text())


def contents(folder):
    """A set's visible files and its list of samples, with their bytes."""
    paths = [*Path(folder).glob("[!.]*"), Path(folder, ".binfeed/samples.jsonl")]
    return {path.name: path.read_bytes() for path in paths}


def stamps(folder):
    """What changes when a set's visible file is written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).glob("[!.]*")}


def key_paths(value, above=""):
    """The path of every key in a JSON value. A list's items share one path."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, above)}
    if isinstance(value, dict):
        return {
            path
            for key, item in value.items()
            for path in {f"{above}/{key}", *key_paths(item, f"{above}/{key}")}
        }
    return set()


def assert_holds(new, old, where=""):
    """`new` has every key and value of `old`, up to rounding, and may have more keys."""
    if isinstance(old, dict):
        assert set(new) >= set(old), where
        for key in old:
            assert_holds(new[key], old[key], f"{where}/{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for pair in zip(new, old, strict=True):
            assert_holds(*pair, where)
    else:
        assert new == (pytest.approx(old, abs=1e-5) if isinstance(old, float) else old), where


def assert_same_steps(new, old):
    """What a changed recipe is called, and what it counts as changed, are no steps."""
    assert_holds(new, {key: old[key] for key in old if key not in ("name", "model", "changed")})


def assert_same_figures(folder, stored):
    old = read_json(stored.files / "comparison/comparison.json")
    for row in old["rows"]:
        for loss in row.get("class_losses", ()):
            del loss["name"]  # only the set has it
    assert_holds(read_json(f"{folder}/comparison.json"), {key: old[key] for key in FIGURES})


def write_afresh(run, stored, thing):
    """Run the command that wrote `thing`, into the folder `fresh`."""
    run(*stored.command(thing)[:-1], "fresh")


def take_installed_decoders(run, stored, thing):
    """Put the installed decoders' versions into a stored set, since one of other versions is refused."""
    write_afresh(run, stored, thing)
    installed = read_json("fresh/.binfeed/manifest.json")["versions"]
    for path in Path(thing, ".binfeed").glob("*.json"):
        metadata = read_json(path)
        versions = {name: installed.get(name, old) for name, old in metadata.get("versions", {}).items()}
        if versions != metadata.get("versions", {}):
            path.write_text(json.dumps(metadata | {"versions": versions}))


@pytest.mark.parametrize("name", SETS)
def test_a_set_opens_whole(stored, name):
    facts = stored.record["sets"][name]
    rows = []
    for file in read_json(f"{name}/.binfeed/manifest.json")["batches"]:
        values = np.fromfile(Path(name, file["file"]), facts["dtype"])
        rows += list(values.reshape(-1, *facts["sample_shape"])[: file["rows"]])

    batches = pickle.loads(pickle.dumps(binfeed.open_batches(name)))

    told = {key: getattr(batches, key) for key in facts}
    told |= {"labels": batches.labels.tolist(), "dtype": batches.dtype.name}
    told |= {"recipe": dict(batches.recipe), "skipped": dict(batches.skipped)}
    assert_holds(json.loads(json.dumps(told)), facts)
    assert batches.path == Path(name)
    assert len(batches) == math.ceil(len(rows) / facts["batch_size"])
    for read in (list(batches), [batches[index] for index in range(len(batches))], list(batches.read(3))):
        np.testing.assert_array_equal(np.concatenate([batch.data for batch in read]), rows, strict=True)
        assert [label for batch in read for label in batch.labels] == facts["labels"]
        assert [source for batch in read for source in batch.sources] == facts["sources"]


@pytest.mark.parametrize("name", SETS)
def test_a_sets_checksums_still_tell_whole_from_damaged(run, stored, name):
    run("verify-dataset", name)
    file = Path(name, read_json(f"{name}/.binfeed/manifest.json")["batches"][-1]["file"])
    file.write_bytes(file.read_bytes()[::-1])
    assert file.name in run("verify-dataset", name, ok=False).output
    with pytest.raises(binfeed.BinfeedError, match=file.name):
        list(binfeed.open_batches(name).read())


@pytest.mark.parametrize("name", SETS)
def test_the_same_sources_and_flags_give_the_same_set(run, stored, name):
    write_afresh(run, stored, name)
    assert contents("fresh") == contents(name)
    assert binfeed.open_batches("fresh").identity == stored.record["sets"][name]["identity"]
    new, old = (read_json(f"{folder}/.binfeed/manifest.json") for folder in ("fresh", name))
    assert_same_steps(new["recipe"], old.pop("recipe"))
    assert_holds(new, {key: old[key] for key in old if key not in ("versions", "written_by", "skipped")})
    assert key_paths(new) >= key_paths(old)


@pytest.mark.parametrize("name", SETS)
def test_a_rerun_on_a_finished_set_redoes_nothing(run, stored, name):
    take_installed_decoders(run, stored, name)
    before = stamps(name)
    run(*stored.command(name))
    assert stamps(name) == before
    assert binfeed.open_batches(name).identity == stored.record["sets"][name]["identity"]


def test_an_unfinished_set_resumes_and_keeps_its_finished_files(run, stored):
    with pytest.raises(binfeed.BinfeedError, match="unfinished"):
        binfeed.open_batches("unfinished-set")
    take_installed_decoders(run, stored, "unfinished-set")
    before = stamps("unfinished-set")

    run(*stored.command("unfinished-set"))

    assert before
    assert stamps("unfinished-set").items() > before.items()
    assert contents("unfinished-set") == contents("image-set")
    assert binfeed.open_batches("unfinished-set").identity == stored.record["sets"]["image-set"]["identity"]
    assert not list(Path("unfinished-set").rglob("*.part"))


def test_a_ck_set_is_replaced_with_its_lists(run, stored):
    before = stamps("ck-set")
    run(*stored.command("ck-set"), "--overwrite")
    assert not stamps("ck-set").items() & before.items()
    assert contents("ck-set") == contents(stored.files / "ck-set")


def test_ck_variables_give_the_same_results_from_a_ck_set(run, stored):
    run(*stored.command("ck-results")[:-1], "fresh", env=stored.record["ck_variables"])
    new, old = (
        {path.name: np.loadtxt(path).tolist() for path in Path(folder, "predictions").iterdir()}
        for folder in ("fresh", "ck-results")
    )
    assert new.keys() == old.keys()
    assert_holds(new, old)
    new, old = (read_json(f"{folder}/tmp-ck-timer.json") for folder in ("fresh", "ck-results"))
    assert set(new) >= set(old)
    assert_holds(new, {key: old[key] for key in old if "time" not in key and "fps" not in key})


def test_a_run_opens_whole(stored):
    for name in stored.runs:
        record, opened = read_json(f"{name}/report.json"), read_run(Path(name))
        samples = list(map(json.loads, Path(name, "samples.jsonl").read_text().splitlines()))
        assert opened.checksums == record.pop("checksums")
        del record["format"], record["written_by"]
        assert_holds(json.loads(json.dumps(run_record(opened.run))), record)
        assert list(opened.sources) == [sample["source"] for sample in samples]
        assert opened.labels.tolist() == [sample["label"] for sample in samples]
        arrays = [array for outputs in opened.every_output.values() for array in outputs]
        assert {Path(array.filename) for array in arrays} == set(Path(name).absolute().glob("outputs/*"))
        for outputs in opened.every_output.values():
            assert [list(array.shape[1:]) for array in outputs] == [info.shape for info in opened.run.outputs]


def test_a_run_agrees_with_a_fresh_one(run, stored):
    for name in stored.runs:
        run(*stored.command(name)[:-1], f"fresh-{name}")
        said = run("compare", name, f"fresh-{name}", "--min-cosine", 0.999, "--json").stdout
        assert json.loads(said)["verdict"] == "PASS", name


def test_a_run_with_a_damaged_output_is_refused_and_can_be_replaced(run, stored):
    Path("bench-run/outputs/bs1.npy").write_bytes(b"")
    with pytest.raises(binfeed.BinfeedError, match=r"bs1\.npy is damaged"):
        read_run(Path("bench-run"))
    run(*stored.command("bench-run"))
    assert list(read_run(Path("bench-run")).outputs) == [1, 4]


@pytest.mark.parametrize("name", ["bench-run", "score-run"])
def test_a_run_is_replaced_by_one_with_its_keys_and_figures(run, stored, name):
    old = read_json(f"{name}/report.json")
    Path(name, "mine.txt").write_text("kept")

    run(*stored.command(name))

    new = read_json(f"{name}/report.json")
    assert new["created"] != old["created"]
    assert Path(name, "mine.txt").read_text() == "kept"
    assert key_paths(new) >= key_paths(old)
    assert_holds(new, {key: old[key] for key in ("format", "model", "backend", "batch_set", "label_offset")})
    accuracy = ["batch_size", "samples", "top1", "top5", "top1_interval", "mean_class_accuracy"]
    assert_holds(new["results"], [{key: row[key] for key in accuracy} for row in old["results"]])
    for file in (path for path in (stored.files / name).rglob("*") if path.is_file()):
        assert Path(file.relative_to(stored.files)).is_file()
    for file in (stored.files / name / "outputs").iterdir():
        np.testing.assert_allclose(np.load(f"{name}/outputs/{file.name}"), np.load(file), atol=1e-5)
    assert Path(name, "samples.jsonl").read_bytes() == (stored.files / name / "samples.jsonl").read_bytes()
    run("compare", stored.files / name, name, "--max-drop", 60)


def test_a_comparison_is_replaced_by_one_with_its_keys_and_figures(run, stored):
    old = read_json("comparison/comparison.json")
    changed = Path("comparison/changed.csv").read_bytes()

    run(*stored.command("comparison"))

    new = read_json("comparison/comparison.json")
    assert new["created"] != old["created"]
    assert key_paths(new) >= key_paths(old)
    assert_same_figures("comparison", stored)
    assert_holds(new, {key: old[key] for key in ("format", "reference", "run")})
    assert set(new["files"]) >= set(old["files"])
    assert all(Path("comparison", name).is_file() for name in old["files"])
    assert Path("comparison/changed.csv").read_bytes() == changed


def test_a_fresh_run_compares_with_a_stored_one_that_has_lost_its_set(run, stored):
    write_afresh(run, stored, "bench-run")
    shutil.rmtree("image-set")
    run(*[{"bench-run": "fresh", "comparison": "judged"}.get(w, w) for w in stored.command("comparison")])
    assert_same_figures("judged", stored)


@pytest.mark.usefixtures("one_fake_gpu")
def test_an_engine_benches_with_the_recipe_in_its_sidecar(run, stored):
    sidecar = read_json("model.engine.json")
    Path("pictures/red/broken.jpg").unlink()

    run("bench", "pictures", "--model", "model.engine", "--batch-size", 4, "--time-budget", 0, "-o", "fresh")

    report = read_json("fresh/report.json")
    assert (report["backend"], report["precision"]) == ("tensorrt", sidecar["precision"])
    assert_same_steps(report["batch_set"]["recipe"], sidecar["recipe"])
    np.testing.assert_allclose(
        np.load("fresh/outputs/bs4.npy"), np.load("bench-run/outputs/bs4.npy"), atol=0.02
    )


@pytest.mark.usefixtures("one_fake_gpu")
def test_an_engine_refuses_a_set_of_another_recipe(run, stored):
    run(*stored.command("image-set")[:-1], "other", "--mean", "0.1,0.1,0.1")
    bench = ["bench", "other", "--model", "model.engine", "--time-budget", 0]
    assert "mean" in run(*bench, ok=False).output
    run(*bench, "--allow-mismatch")


@pytest.mark.usefixtures("one_fake_gpu")
def test_an_engine_is_replaced_with_its_sidecar(run, stored):
    old = read_json("model.engine.json")
    before = stamps(".")

    run(*stored.command("model.engine"))

    assert all(stamps(".")[name] != before[name] for name in ("model.engine", "model.engine.json"))
    new = read_json("model.engine.json")
    assert_holds(new, {key: old[key] for key in ("model", "model_sha256", "recipe", "precision")})


def test_an_engine_keeps_a_recipe_that_came_from_a_config(stored):
    recipe = stored.record["sets"]["video-set"]["recipe"]
    sidecar = read_json("model.engine.json") | {"recipe": None, "config_recipe": recipe}
    Path("model.engine.json").write_text(json.dumps(sidecar))
    assert_holds(json.loads(json.dumps(read_sidecar(Path("model.engine")).recipe.to_json())), recipe)
