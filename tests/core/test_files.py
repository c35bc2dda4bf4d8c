from pathlib import Path

import pytest

from thalweg.core import files


@pytest.mark.parametrize("protocol", ["s3", "S3", "simplecache::s3", "my-store"])
def test_no_url_is_written_to_as_a_folder(protocol):
    url = f"{protocol}://bucket/notes.txt"
    assert files.is_url(url)
    with pytest.raises(ValueError, match="is a URL"):
        files.write_text(Path(url), "")
    assert [*Path().iterdir()] == []


@pytest.mark.parametrize("path", ["runs", "C://runs", "./s3://bucket", "/data/a://b", "s3:/bucket"])
def test_a_path_is_no_url(path):
    assert not files.is_url(path)
