import re
import subprocess

import pytest

from conftest import ROOT
from tiny_runs import peak_memory


@pytest.fixture
def draw(build, tmp_path):
    def run(config, *options):
        picture = tmp_path / "layout.svg"
        done = subprocess.run([build / "heddle-draw-layout", config, picture, *options], capture_output=True, text=True)
        return done, picture

    return run


@pytest.mark.parametrize("config", sorted((ROOT / "docs/patterns").glob("*.yaml")), ids=lambda file: file.stem)
def test_the_manual_shows_what_each_pattern_draws(draw, config):
    _, picture = draw(config)
    assert picture.read_text() == config.with_suffix(".svg").read_text()


def test_it_draws_a_run_at_its_own_length_and_heads(draw):
    done, picture = draw(ROOT / "configs/long_context.yaml")
    assert "of 128 by 128 blocks" in done.stdout
    assert picture.read_text().count("<text") == 12


def test_the_picture_and_the_density_are_the_layout(draw):
    done, picture = draw(ROOT / "docs/patterns/sliding_window.yaml", "length=60", "pattern.num_sliding_window_blocks=3")
    assert "62.5% of 4 by 4 blocks" in done.stdout
    runs = re.findall(r"M(\d+) (\d+)H(\d+)v1", picture.read_text())
    assert runs == [("0", "0", "2"), ("0", "1", "3"), ("1", "2", "4"), ("2", "3", "4")]


def test_it_draws_a_keep(draw, tmp_path):
    (tmp_path / "module.yaml").write_text("type: FusedAttention\nembed_dim: 8\nnum_heads: 1\nkeep: j <= i or j < 2\n")
    done, picture = draw(tmp_path / "module.yaml", "length=3")
    assert re.findall(r"M(\d+) (\d+)H(\d+)v1", picture.read_text()) == [
        ("0", "0", "2"),
        ("0", "1", "2"),
        ("0", "2", "3"),
    ]
    done, picture = draw(ROOT / "configs/bytes.yaml", "length=1000", "model.attention.keep=i // 8 == j // 8 + h")
    assert "0.8% of 125 by 125 blocks" in done.stdout and picture.read_text().count("<text") == 2


def test_a_dense_run_is_an_error(draw):
    done, picture = draw(ROOT / "configs/bytes.yaml")
    assert done.returncode == 1
    assert "no model.sparse" in done.stderr
    assert not picture.exists()


@pytest.mark.parametrize("name", ["strided", "union"])
def test_a_long_layout_takes_its_own_memory_and_a_small_picture(build, tmp_path, name):
    def peak(blocks):
        settings = ("block_size=16", f"length={16 * blocks}", "pattern.attention=unidirectional", "causal=true")
        config = ROOT / f"docs/patterns/{name}.yaml"
        return peak_memory(build / "heddle-draw-layout", config, tmp_path / "layout.svg", *settings)

    assert peak(32) + 1.5 * 8192**2 > peak(8192)
    assert (tmp_path / "layout.svg").stat().st_size < 1_000_000


def test_a_layout_larger_than_memory_is_refused(draw):
    sizes = ("length=16777216", "heads=4096", "pattern.different_layout_per_head=true")
    done, _ = draw(ROOT / "docs/patterns/strided.yaml", *sizes)
    assert done.returncode == 1 and "GB; lower length or heads" in done.stderr
