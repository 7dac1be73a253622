import pytest

from binfeed.core.cache import cache_path, made_once


@pytest.mark.parametrize("damaged", ["model.onnx", "model.onnx.sha256"])
@pytest.mark.parametrize("content", [None, b"", b"whale"])
def test_a_cached_file_is_made_again_unless_it_is_as_it_was_made(tmp_path, damaged, content):
    made = []

    def fetch():
        return made_once(
            tmp_path / "model.onnx", lambda path: made.append(path.write_bytes(b"whole"))
        ).read_bytes()

    assert (fetch(), fetch(), len(made)) == (b"whole", b"whole", 1)
    (tmp_path / damaged).unlink() if content is None else (tmp_path / damaged).write_bytes(content)
    assert (fetch(), fetch(), len(made)) == (b"whole", b"whole", 2)


def test_the_name_changes_with_the_parts_and_with_the_code(tmp_path):
    code = tmp_path / "maker.py"
    code.write_text("1")
    first = cache_path("models", "m.onnx", [1], [code])
    assert cache_path("models", "m.onnx", [1], [code]) == first != cache_path("models", "m.onnx", [2], [code])
    code.write_text("2")
    assert cache_path("models", "m.onnx", [1], [code]) != first
