import json
from pathlib import Path

import pytest

from binfeed.batches.options import WriteOptions
from binfeed.batches.writer import write_set
from binfeed.core.errors import BinfeedError
from binfeed.core.execution.processes import Processes
from tests.support.sets import Samples, records, sample, settings, snapshot, write


class Streamed:
    def __init__(self, fails_at=None, short_by=0):
        self.fails_at, self.short_by = fails_at, short_by

    def prepare(self, sample_count):
        pass

    def check(self, record):
        pass

    def stream(self, record, write):
        if record.source == self.fails_at:
            raise OSError(5, "Input/output error")
        data = memoryview(sample(record).tobytes()[self.short_by :])
        for first in range(0, len(data), 50):
            write(data[first : first + 50])
        return {"frame_indices": [record.size, 0]}


def streamed(folder, producer, tail="pad", **choices):
    return write_set(
        Path(folder), settings(tail=tail), records(10), producer, WriteOptions(workers=1), **choices
    )


def batches(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.bin")}


@pytest.mark.parametrize("tail", ["pad", "short", "drop"])
def test_streaming_in_processes_gives_the_bytes_of_rows_in_threads(tail):
    write(Path("rows"), 10, Samples(), tail=tail)
    streamed("stream", Streamed(), tail, run=Processes())
    assert batches("stream") == batches("rows") != {}


def test_facts_survive_a_resume_and_a_repair():
    streamed("whole", Streamed())
    with pytest.raises(BinfeedError, match=r"Cannot read c0/9\.jpg"):
        streamed("resumed", Streamed(fails_at="c0/9.jpg"), run=Processes())
    assert streamed("resumed", Streamed(fails_at="c0/0.jpg")).files_written == 1
    Path("resumed/test_1.bin").unlink()
    assert streamed("resumed", Streamed()).files_written == 1
    assert snapshot(Path("resumed")) == snapshot(Path("whole"))
    lines = Path("resumed/.binfeed/samples.jsonl").read_text().splitlines()
    assert [json.loads(line)["frame_indices"] for line in lines] == [[100 + n, 0] for n in range(10)]


def test_a_sample_of_the_wrong_length_cannot_shift_the_rest():
    with pytest.raises(BinfeedError, match="gave 236 bytes, and its shape needs 240"):
        streamed("set", Streamed(short_by=4))
    assert not batches("set")
