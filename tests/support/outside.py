"""Writes scores as the device tools do."""

import json
from pathlib import Path

import numpy as np

from binfeed.batches.reader import finished_manifest


def batch_outputs(batch_set, scores, padding=7.0):
    """Each batch file's stem and its rows of `scores`, with `padding` as the answer to padded rows."""
    contents = finished_manifest(Path(batch_set)).contents
    for number, file in enumerate(contents.files):
        rows = np.full((contents.settings.stored_rows(file), *scores.shape[1:]), padding, scores.dtype)
        rows[: file.rows] = scores[number * contents.settings.batch_size :][: file.rows]
        yield file.name.rpartition(".")[0], rows


def write_outputs(folder, batch_set, scores, form, padding=7.0):
    """`form` is one of FORMS. Returns the folder that holds the files."""
    inner, name, write = FORMS[form]
    (folder := Path(folder, inner)).mkdir(parents=True, exist_ok=True)
    for stem, rows in batch_outputs(batch_set, scores, padding):
        write(folder / name.format(stem), rows)
    return folder


def trtexec_json(**outputs):
    """Laid out as trtexec's is, where nan and inf are bare."""
    entries = (
        f'{{ "name" : "{name}"\n  , "dimensions" : "{"x".join(map(str, rows.shape))}"\n'
        f'  , "values" : [ {", ".join(f"{value:g}" for value in rows.ravel().tolist())} ]\n  }}\n'
        for name, rows in outputs.items()
    )
    return f"[\n  {', '.join(entries)}]\n"


def write_summary(folder, times_ms, batch_size):
    summary = {"npu_compute_time_list": times_ms, "throughput": 1000 * batch_size / np.mean(times_ms)}
    Path(f"{folder}_summary.json").write_text(json.dumps(summary))


def _text(style):
    def write(path, rows):
        np.savetxt(path, rows.reshape(-1, rows.shape[-1]), style, newline=" \n")

    return write


def _raw(path, rows):
    rows.tofile(path)


FORMS = {
    "msame text": ("20240131_093000", "{}_output_0.txt", _text("%g")),
    "msame bin": ("20240131_093000", "{}_output_0.bin", _raw),
    "ais_bench text": ("2024_01_31-09_30_00", "{}_0.txt", _text("%f")),
    "ais_bench bin": ("2024_01_31-09_30_00", "{}_0.bin", _raw),
    "ais_bench npy": ("2024_01_31-09_30_00", "{}_0.npy", np.save),
    "trtexec json": ("", "{}.json", lambda path, rows: path.write_text(trtexec_json(logits=rows))),
    "npy plain": ("", "{}.npy", np.save),
}
