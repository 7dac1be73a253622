"""Single files of each type: their values, and the kind of each fault."""

import numpy as np
import pytest

from binfeed.core.progress import Remarks
from binfeed.runtime.vendors import ascend, trtexec
from binfeed.runtime.vendors.formats import BadOutputError, FaultKind
from binfeed.runtime.vendors.plain import TEXT
from tests.support.outside import trtexec_json

ENCODINGS = ["ascii", "utf-8-sig", "utf-16"]
JSON = trtexec.FORMATS[0].file_type


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("width", [2, 1000])
@pytest.mark.parametrize("style", ["%g", "%f", "%e", "%d"])
def test_numbers_in_each_encoding(tmp_path, encoding, width, style):
    rows = np.random.default_rng(0).integers(-9, 9, (2, width)).astype(np.float32)
    path = tmp_path / "output"
    path.write_text("".join(" ".join(style % value for value in row) + " \n" for row in rows), encoding)
    assert TEXT.holds_values(path)
    assert np.array_equal(TEXT.read(path, None).array, rows)
    path.write_text(trtexec_json(logits=rows), encoding)
    assert np.array_equal(JSON.read(path, None).array, rows)


@pytest.mark.parametrize(
    ("file_type", "data", "kind"),
    [
        (TEXT, b"1 2 \n3 4.2", FaultKind.SHORT),
        (TEXT, "1 2 \n3 4.2".encode("utf-16"), FaultKind.SHORT),
        (TEXT, b"1 2\n3\n", FaultKind.SHORT),
        (TEXT, b"# nothing\n", FaultKind.SHORT),
        (TEXT, b"1 two\n3 4\n", FaultKind.OTHER),
        (TEXT, bytes(64), FaultKind.OTHER),
        (JSON, b'[{"name": "y", "dimensions": "2x2", "values": [1, 2, 3]}]', FaultKind.SHORT),
        (JSON, b'[{"name": "y", "dimensions": "0x2", "values": [1, 2]}]', FaultKind.SHORT),
        (JSON, b'[{"name": "y", "dimensions": "1x2", "values": [1, null]}]', FaultKind.OTHER),
        (JSON, b"[]", FaultKind.OTHER),
    ],
)
def test_a_fault_has_a_kind(tmp_path, file_type, data, kind):
    (path := tmp_path / "output").write_bytes(data)
    with pytest.raises(BadOutputError) as raised:
        file_type.read(path, None)
    assert raised.value.kind is kind


def test_a_character_cut_at_the_end_of_the_sniffed_bytes_does_not_hide_an_output(tmp_path, capsys):
    (path := tmp_path / "output").write_text(f"1 2 3\n# {'鸟' * 1000}\n4 5 6\n", "utf-8")
    assert TEXT.holds_values(path)
    assert capsys.readouterr().err == ""


def test_a_comment_may_be_in_any_encoding(tmp_path):
    (path := tmp_path / "output").write_text("# 输出结果\n1 2 3\n4 5 6\n", "gbk")
    assert TEXT.read(path, None).array.tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("times", ["[]", "[0]", "[1, Infinity]", '["1"]', "null"])
def test_a_summary_without_usable_times_draws_a_warning(tmp_path, times):
    (tmp_path / "run_summary.json").write_text(f'{{"npu_compute_time_list": {times}, "throughput": 1}}')
    remarks = Remarks()
    assert ascend.FORMATS[-1].read_timings(tmp_path / "run", 4, remarks) is None
    assert "no timings" in remarks.warnings[0]
