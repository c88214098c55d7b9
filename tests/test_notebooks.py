"""The notebooks run, and their executed copies match. Each notebook asserts its own outcome."""

import json
import os
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import skimage.data
from PIL import ExifTags, Image

from cases import THOROUGH
from processes import finish, start_python

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = ROOT / "notebooks"
NAMES = sorted({path.stem for path in NOTEBOOKS.iterdir() if path.suffix in (".py", ".ipynb")})
SMALLER = {"mri": {"SIZE": 80}, "particle_mesh": {"SIZE": 32, "UPDATES": 200}}
"""The constants that a quick run changes. The notebooks' assertions hold at these sizes too."""


@pytest.fixture
def run(monkeypatch, tmp_path):
    """``run(name, *args, **constants)`` runs a script in this process, which has imported JAX."""

    def run(name, *args, **constants):
        script = NOTEBOOKS / f"{name}.py"
        source = script.read_text(encoding="utf-8")
        for constant, value in constants.items():
            source, count = re.subn(rf"(?m)^{constant} = \d+$", f"{constant} = {value}", source)
            assert count == 1, f"{name} must set {constant} once, on a line of its own."
        monkeypatch.setattr(sys, "argv", [str(script), *args])
        exec(compile(source, script, "exec"), {"__name__": "__main__"})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # A script lifts it.
    monkeypatch.setattr(plt, "show", lambda: None)
    plt.switch_backend("Agg")
    yield run
    plt.close("all")


def script_cells(name):
    """The type and source of each cell of a script in jupytext's percent format."""
    text = (NOTEBOOKS / f"{name}.py").read_text(encoding="utf-8")
    _, *pieces = re.split(r"^# %%(.*)\n", text, flags=re.MULTILINE)
    return [
        ("markdown", re.sub(r"^# ?", "", source, flags=re.MULTILINE).strip())
        if "[markdown]" in marker
        else ("code", source.strip())
        for marker, source in zip(pieces[::2], pieces[1::2])
    ]


def psnrs(stdout):
    found = re.search(r"PSNR: jaxops (\S+) dB, plain JAX (\S+) dB", stdout)
    return float(found[1]), float(found[2])


@pytest.mark.parametrize("name", [name for name in NAMES if name != "hologram"])
def test_notebook_runs(name, run):
    run(name, **({} if THOROUGH else SMALLER.get(name, {})))


@pytest.mark.parametrize("name", NAMES)
def test_executed_copy_matches_the_script(name):
    notebook = json.loads((NOTEBOOKS / f"{name}.ipynb").read_text(encoding="utf-8"))
    cells = notebook["cells"]
    assert [(c["cell_type"], "".join(c["source"]).strip()) for c in cells] == script_cells(name)
    assert notebook["metadata"]["kernelspec"]["name"] == "python3"
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    text = "".join("".join(o.get("text", o.get("data", {}).get("text/plain", ""))) for o in outputs)
    assert not re.findall(r"(?<!\w)/\w+/\S+", text), "An output shows a path on one machine."


def test_the_manual_lists_every_notebook():
    settings = (ROOT / "docs" / "conf.py").read_text(encoding="utf-8")
    assert sorted(re.findall(r"notebooks/(\w+)", settings)) == NAMES


def test_hologram_converges(tmp_path):
    stdout = finish(start_python([NOTEBOOKS / "hologram.py"], tmp_path, MPLBACKEND="Agg"))
    ours, plain = psnrs(stdout)
    assert ours > 45
    assert ours > plain - 2
    assert re.search(r"jaxops [\d.]+ ms, plain JAX [\d.]+ ms", stdout)
    with Image.open(tmp_path / "hologram.png") as picture:
        target, _, reconstruction = np.array_split(np.asarray(picture.convert("L")), 3, axis=1)
    assert target.std() > 50
    assert reconstruction.mean() == pytest.approx(target.mean(), rel=0.05)


def test_hologram_of_a_given_photograph(run, tmp_path, capsys):
    Image.fromarray(skimage.data.astronaut()[:301]).save(tmp_path / "my photo.jpg")
    run("hologram", "my photo.jpg", "--output", "out.jpg", "--steps", "40")
    stdout = capsys.readouterr().out
    assert "40/40" in stdout
    assert psnrs(stdout)[0] > 25
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my photo.jpg", "out.jpg"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["missing.jpg"], "cannot read missing.jpg: No such file"),
        (["--output", "missing/out.png"], "cannot write missing/out.png: No such file"),
    ],
)
def test_hologram_stops_early_with_one_line(args, cause, run, tmp_path, capsys):
    with pytest.raises(SystemExit, match=rf"^hologram: {cause}.*\Z"):
        run("hologram", *args)
    assert capsys.readouterr().out == ""
    assert not list(tmp_path.iterdir())


@pytest.fixture
def hologram(monkeypatch):
    """The hologram's imports and its functions for files, without the descent."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # It lifts the limit.
    names = {}
    for kind, source in script_cells("hologram"):
        if kind == "code" and (source.startswith("import ") or "def load_photo" in source):
            exec(source, names)
    return names


@pytest.fixture(scope="module")
def photo():
    return Image.fromarray(skimage.data.astronaut()[:160, 100:356])


def grey(image):
    levels = np.asarray(image.convert("L"), np.float64)
    return levels / levels.max()


def sixteen_bits(image, dtype):
    return Image.fromarray((grey(image) * 65535).astype(dtype))


VARIANTS = {
    "rgb.jpg": lambda image: image,
    "rgb.webp": lambda image: image,
    "rgba.png": lambda image: image.convert("RGBA"),
    "palette.png": lambda image: image.quantize(),
    "palette.gif": lambda image: image.quantize(),
    "grey.png": lambda image: image.convert("L"),
    "grey_alpha.png": lambda image: image.convert("LA"),
    "16_bit.png": lambda image: sixteen_bits(image, "<u2"),
    "16_bit_big_endian.tif": lambda image: sixteen_bits(image, ">u2"),
    "float.tif": lambda image: Image.fromarray(grey(image).astype(np.float32)),
    "cmyk.jpg": lambda image: image.convert("CMYK"),
    "large.jpg": lambda image: image.resize((2560, 1600)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_photograph_formats(name, hologram, photo, tmp_path):
    saved = VARIANTS[name](photo)
    saved.save(tmp_path / name, quality=95)
    expected = grey(saved if saved.mode == "P" else photo)  # A palette loses the highlights.
    assert np.abs(hologram["load_photo"](tmp_path / name) - expected).mean() < 0.02


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.tif"])
def test_photograph_is_turned_upright(name, hologram, photo, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif, quality=95)
    assert np.abs(hologram["load_photo"](tmp_path / name) - grey(photo)).mean() < 0.02


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_parts_get_no_light(mode, hologram, tmp_path):
    pixels = np.full((256, 256, 4), 255, np.uint8)
    pixels[:, :100, 3] = 0
    Image.fromarray(pixels).convert(mode).save(tmp_path / "cut_out.png")
    loaded = hologram["load_photo"](tmp_path / "cut_out.png")
    np.testing.assert_array_equal(loaded, pixels[..., 3] / 255)


@pytest.mark.parametrize(
    ("size", "shape"), [((1, 1), (256, 256)), ((5000, 2), (1, 256)), ((30, 40), (256, 192))]
)
def test_photograph_keeps_its_aspect(size, shape, hologram, tmp_path):
    Image.new("L", size, 100).save(tmp_path / "flat.png")
    loaded = hologram["load_photo"](tmp_path / "flat.png")
    np.testing.assert_allclose(loaded, np.ones(shape), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("text.png", "not an image"), ("black.png", "all black"), ("cut.png", "truncated")],
)
def test_bad_photograph(name, cause, hologram, photo, tmp_path):
    (tmp_path / "text.png").write_text("not a picture")
    Image.new("RGB", (8, 8)).save(tmp_path / "black.png")
    photo.save(tmp_path / "cut.png")
    os.truncate(tmp_path / "cut.png", 5000)
    with pytest.raises(SystemExit, match=f"{name}.*{cause}"):
        hologram["load_photo"](tmp_path / name)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("photo.png", "the photograph itself"), ("out.txt", "must end in"), (".", "a directory")],
)
def test_bad_output(name, cause, hologram, tmp_path):
    (tmp_path / "photo.png").write_bytes(b"kept")
    with pytest.raises(SystemExit, match=cause):
        hologram["check_output"](tmp_path / name, tmp_path / "photo.png")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"kept"]
