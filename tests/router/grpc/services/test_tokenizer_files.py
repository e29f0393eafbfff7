"""A worker's archive is not trusted."""

import tempfile
from io import BytesIO
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZipFile

import pytest

from router.grpc.services import tokenizer_files
from router.grpc.services.tokenizer_files import unpacked
from router.prompts.exact.local import LocalTokenizer
from tests.support.sim.grpc_tokenizer import archive


def with_files(files, compression=ZIP_DEFLATED):
    with ZipFile(buffer := BytesIO(archive()), "a", compression) as extended:
        for name, content in files.items():
            extended.writestr(name, content)
    return buffer.getvalue()


def test_only_known_names_are_read_and_nothing_is_left_behind(tmp_path, monkeypatch):
    (inner := tmp_path / "inner").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(inner))
    names = ("../outside", "../../outside", str(tmp_path / "absolute"), "sub/tokenizer.json")
    with unpacked(with_files(dict.fromkeys(names, "x"))) as folder:
        local = LocalTokenizer(folder)
    assert local.has_template and local.tokenizer.decode([104, 105]) == "hi"
    assert list(tmp_path.rglob("*")) == [inner]


def test_a_file_that_inflates_without_a_bound_is_refused(monkeypatch):
    monkeypatch.setattr(tokenizer_files, "_MAX_FILE_BYTES", 100_000)
    with pytest.raises(ValueError, match="is over 100000 bytes"):
        unpacked(with_files({"chat_template.json": " " * 200_000})).__enter__()
    with pytest.raises(ValueError, match="is not deflated"):
        unpacked(with_files({"chat_template.json": "{}"}, ZIP_BZIP2)).__enter__()
