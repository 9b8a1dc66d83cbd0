"""Tests of `format_count`, `compute_polyp_score` and `replace_atomically`."""

import numpy as np
import pytest

from toponode_model.assessment import compute_polyp_score
from toponode_model.utils.files import replace_atomically
from toponode_model.utils.text import format_count


@pytest.mark.parametrize(("count", "expected"), [(0, "0 jobs"), (1, "1 job"), (2, "2 jobs")])
def test_format_count_uses_singular_only_for_one(count, expected):
    assert format_count(count, "job") == expected


def test_compute_polyp_score_accepts_mapping():
    assert compute_polyp_score({"none": 0.25, "small": 0.5, "large": 0.25}) == 0.75


def test_compute_polyp_score_returns_one_score_per_row():
    probabilities = np.array([[0.25, 0.5, 0.25], [1, 0, 0]])
    assert compute_polyp_score(probabilities).tolist() == [0.75, 0]


def test_replace_atomically_replaces_file_when_block_ends(tmp_path):
    path = tmp_path / "manifest.json"
    path.write_text("old")

    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert path.read_text() == "old"

    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_replace_atomically_keeps_old_file_after_error(tmp_path):
    path = tmp_path / "manifest.json"
    path.write_text("old")

    with pytest.raises(RuntimeError), replace_atomically(path) as temporary_path:
        temporary_path.write_text("incomplete")
        raise RuntimeError

    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]
