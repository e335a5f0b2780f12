import datasets
import fsspec
import pyarrow
import pyarrow.parquet
import pytest
from fsspec.tests import abstract


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self):
        return fsspec.filesystem("millrace", auto_mkdir=True)

    @pytest.fixture
    def fs_path(self, volume):
        return str(volume)


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


def test_ranges_text_compression_and_appends(folder):
    fs = fsspec.filesystem("millrace")
    url = f"millrace://{folder}/a b%é"
    fs.pipe_file(url, b"0123456789")
    bounds = [(None, None), (2, 5), (-3, None), (1, -1), (7, 3), (8, 99), (-99, 2)]
    starts, ends = map(list, zip(*bounds))
    assert fs.cat_ranges([url] * len(bounds), starts, ends) == [
        b"0123456789"[slice(*each)] for each in bounds
    ]
    found, missing = fs.cat_ranges([url, url + "?"], 0, 2)
    assert found == b"01" and isinstance(missing, FileNotFoundError)

    for mode in ("wt", "at"):
        with fsspec.open(url + ".gz", mode, compression="infer") as file:
            file.write("é\n")
    with fsspec.open(url + ".gz", "rt", compression="infer") as file:
        assert file.readlines() == ["é\n"] * 2


def test_pyarrow_and_datasets_read_past_fuse(volume, counted, tmp_path, monkeypatch):
    table = pyarrow.table(
        {"number": range(50_000), "text": [f"row {number}" for number in range(50_000)]}
    )
    fs = fsspec.filesystem("millrace")
    for name in ("a", "b"):
        pyarrow.parquet.write_table(
            table, f"{volume}/{name}.parquet", filesystem=fs, row_group_size=9000
        )
    assert pyarrow.parquet.read_table(f"{volume}/a.parquet", filesystem=fs) == table
    assert (
        pyarrow.parquet.read_table(
            str(volume), filesystem=fs, columns=["number"]
        ).num_rows
        == 100_000
    )

    options = {
        "data_files": f"millrace://{volume}/*.parquet",
        "split": "train",
        "cache_dir": str(tmp_path),
    }
    before = counted("native_bytes_total")
    streamed = datasets.load_dataset("parquet", streaming=True, **options)
    assert list(streamed.skip(49_999).take(2)) == [
        {"number": n, "text": f"row {n}"} for n in (49_999, 0)
    ]
    assert counted("native_bytes_total") > before > 0
    assert counted('fuse_requests_total.*"(read|write)"') == 0

    # Offline, it refuses to copy any URL to its cache. Online, it would report the load to its makers.
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    assert datasets.load_dataset("parquet", **options)[50_001] == {
        "number": 1,
        "text": "row 1",
    }
