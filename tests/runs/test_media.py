import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image

import thalweg as tw
from thalweg.runs.media import MediaFiles, read_text

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
CHW = torch.from_numpy(RGB).permute(2, 0, 1)
NAMES = [
    "a/b",
    "a_b",
    "A/b",
    "../../up",
    "/etc/x",
    "..",
    "con",
    "é 猫",
    "<b>",
    "\0\ud800",
    "x" * 999,
]


def stored(folder, image):
    MediaFiles(folder).save_image(1, "x", image)
    with Image.open(tw.Run(folder).media["x"][1]) as picture:
        assert picture.format == "PNG"
        return np.asarray(picture)


@pytest.mark.parametrize(
    "image",
    [
        RGB,
        RGB / 255,
        RGB.transpose(2, 0, 1),
        CHW,
        CHW.long(),
        CHW[None],
        (CHW / 255).requires_grad_(),
        (CHW / 255).half(),
        torch.from_numpy(RGB),
        Image.fromarray(RGB),
        Image.fromarray(RGB).convert("CMYK"),
    ],
)
def test_every_layout_gives_the_same_pixels(tmp_path, image):
    assert np.array_equal(stored(tmp_path, image), RGB)


def test_grey_images_masks_and_bfloat16_keep_their_pixels(tmp_path):
    assert np.array_equal(stored(tmp_path, CHW[0]), RGB[..., 0])
    assert np.array_equal(stored(tmp_path, CHW[0, :3]), RGB[:3, :, 0])
    assert np.array_equal(stored(tmp_path, CHW[0] > 99), (RGB[..., 0] > 99) * 255)
    assert stored(tmp_path, torch.tensor([[0, 1.005]]).bfloat16()).tolist() == [[0, 255]]


def test_a_batch_is_a_grid_in_reading_order(tmp_path):
    grid = stored(tmp_path, torch.stack([CHW // (n + 1) for n in range(5)]))
    assert grid.shape == (2 * 5 + 2, 3 * 7 + 2 * 2, 3)
    for n in range(5):
        assert np.array_equal(grid[n // 3 * 7 :, n % 3 * 9 :][:5, :7], RGB // (n + 1))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (torch.tensor([[-1.0, 1.0]]), r"from -1 to 1. Rescale it"),
        (torch.tensor([[0.0, torch.nan]]), "from nan to nan"),
        (torch.tensor([[0, 256]]), "int64 from 0 to 256"),
        (torch.zeros(16, 8, 8), r"shape \(16, 8, 8\).*images\[:, None\]"),
        (torch.zeros(8), r"shape \(8,\)"),
        (torch.zeros(0, 3, 8, 8), "is empty"),
        (torch.zeros(8, 8, dtype=torch.cfloat), "real numbers"),
        ([CHW, CHW], "got list.*torch.stack"),
    ],
)
def test_a_bad_image_is_refused_by_name(tmp_path, image, message):
    with pytest.raises((TypeError, ValueError), match=f"'fakes'.*{message}"):
        MediaFiles(tmp_path).save_image(1, "fakes", image)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "text"), [("", "a"), (3, "a"), ("x", ["a"]), ("x", b"a")])
def test_a_bad_name_or_text_is_refused(tmp_path, name, text):
    with pytest.raises((TypeError, ValueError), match=r"needs a name|must be a str"):
        MediaFiles(tmp_path).save_text(1, name, text)


def test_any_name_comes_back_and_stays_in_the_folder(tmp_path):
    (run := tmp_path / "runs" / "run").mkdir(parents=True)
    for number, name in enumerate(NAMES):
        MediaFiles(run).save_text(3, name, f"{number}\r\n猫")
    media = tw.Run(run).media
    assert {name: read_text(paths[3]) for name, paths in media.items()} == {
        name: f"{number}\r\n猫" for number, name in enumerate(NAMES)
    }
    assert {p.parent.parent for p in tmp_path.rglob("*") if p.is_file()} == {run / "media"}


def test_saving_again_replaces_and_truncating_drops_later_steps(tmp_path):
    files = MediaFiles(tmp_path)
    files.truncate(0)
    assert files.paths() == {}
    for step in (10, 2, 9):
        files.save_image(step, "x", RGB)
    files.save_text(9, "x", "first")
    files.save_text(9, "x", "second")
    files.save_text(10, "late", "")
    files.truncate(9)
    assert {name: list(paths) for name, paths in files.paths().items()} == {"x": [2, 9]}
    assert read_text(files.paths()["x"][9]) == "second"
    assert len(list(tmp_path.rglob("*.png"))) == 1


def test_a_kill_leaves_only_whole_files(tmp_path):
    program = (
        "import itertools, pathlib, sys; from thalweg.runs.media import MediaFiles\n"
        "assert 'torch' not in sys.modules\n"
        "for step in itertools.count(1):\n"
        "    MediaFiles(pathlib.Path(sys.argv[1])).save_text(step, str(step % 9), 'x' * 10**6)"
    )
    files = MediaFiles(tmp_path)
    with subprocess.Popen([sys.executable, "-c", program, tmp_path]) as process:
        while len(files.paths()) < 4 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert {p.stat().st_size for paths in files.paths().values() for p in paths.values()} == {10**6}
    files.truncate(2)
    assert sorted(files.paths()) == ["1", "2"]
    assert not list(tmp_path.rglob(".partial*"))
