"""Several views of the same points, against the rule written out with a dictionary."""

import math
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gmm_nig import Fusion, Prediction, entropy

UTM = torch.tensor([500_000.0, 5_400_000.0, 300.0], dtype=torch.float64)


def view(probs, trust=1.0):
    probs = torch.as_tensor(probs)
    ones = torch.ones(len(probs))
    return Prediction(
        probs.argmax(1),
        probs,
        probs.amax(1),
        entropy(probs),
        torch.rand(len(probs)),
        trust * ones,
        torch.rand(len(probs)),
    )


def random_view(points, classes=4):
    return view(torch.randn(points, classes).softmax(1), torch.rand(points) + 0.01)


def by_hand(views, keys):
    found = defaultdict(list)
    for out, own in views:
        for point, key in enumerate(own):
            found[key].append([field[point].double() for field in out])
    rows = []
    for key in keys:
        labels, probs, _, _, novelty, trust, drift = map(
            torch.stack, zip(*found[key], strict=True)
        )
        weights = (trust**2 + 1e-6) / (trust**2 + 1e-6).sum()
        probs, label = (weights @ probs.log()).softmax(0), labels.long().bincount(weights).argmax()
        means = [weights @ field for field in (novelty, trust, drift)]
        rows.append([label, probs, probs[label], entropy(probs, 0), *means])
    return Prediction(*map(torch.stack, zip(*rows, strict=True))).to(torch.float32)


@given(st.integers(0, 999), st.lists(st.integers(1, 300), min_size=1, max_size=5), st.booleans())
def test_equals_the_weighted_mean_logarithm_and_the_vote(seed, sizes, placed):
    torch.manual_seed(seed)
    fusion, views = Fusion(0.25 if placed else None), []
    for size in sizes:
        where = UTM + torch.randn(size, 3) / 3 if placed else torch.randint(100, (size,)) << 30
        keys = list(map(tuple, (where * 4).floor().tolist())) if placed else where.tolist()
        views.append((random_view(size), keys))
        fusion.add(views[-1][0], where)
    assert_close(fusion.read(where), by_hand(views, keys), atol=1e-4, rtol=1e-4)
    assert len(fusion) == len({key for _, keys in views for key in keys})


def test_a_map_in_many_tables_reads_as_one(monkeypatch):
    views = [
        (random_view(200), torch.rand(200, 3) * 4 + torch.tensor([n, 0, 0])) for n in range(20)
    ]
    results = []
    for rows in 1 << 20, 50:
        monkeypatch.setattr("gmm_nig.fusion._ROWS", rows)
        fusion = Fusion(1.0)
        for out, where in views:
            fusion.add(out, where)
        results.append([fusion.read(where) for _, where in views])
    assert len(fusion._tables) > 9
    assert_close(*results)


def test_repeating_a_view_adds_no_confidence():
    fusion, out, index = Fusion(), random_view(50), torch.arange(50)
    for _ in range(10):
        fusion.add(out, index)
    assert_close(fusion.read(index), out)


def test_a_rare_class_wins_by_its_votes_and_an_untrusted_view_spoils_nothing():
    fusion, one = Fusion(), torch.zeros(1, dtype=torch.int64)
    pedestrian = view([[0.7, 0.3]])._replace(labels=one + 1)  # as the model has it
    for out in pedestrian, pedestrian, view([[0.99, 0.01]]):
        fusion.add(out, one)
    before = fusion.read(one)
    assert before.labels == 1 and before.confidence < 0.5
    fusion.add(view([[1.0, 0.0]] * 5, trust=0.02), one.expand(5))
    assert_close(fusion.read(one)[:4], before[:4], atol=0.01, rtol=0)


def test_invalid_unplaced_and_unseen_points():
    fusion, out = Fusion(1.0), view([[0.0, 0.2, 0.8]] * 3)
    out.novelty[0] = math.inf
    where = torch.tensor([[0.0, 0, 0], [math.nan, 0, 0], [5, 5, 5], [9, 9, 9]])
    fusion.add(out, where[:3])
    fused = fusion.read(where)
    assert fused.novelty.isfinite().tolist() == [False, False, True, False] and len(fusion) == 1
    assert_close(fused.probs[2:], torch.tensor([[0, 0.2, 0.8], [0, 0.5, 0.5]]))
    assert fused.labels.tolist() == [1, 1, 2, 1] and fused.trust.tolist() == [0, 0, 1, 0]


def test_a_grid_with_arrays_for_positions_and_no_points_at_all():
    out, where = random_view(24), torch.randn(2, 3, 4, 3).double()
    grid = Prediction(*(f.view(2, 3, 4, -1).movedim(-1, 1).squeeze(1) for f in out))
    fusion = Fusion(1e-3)
    fusion.add(random_view(0), torch.empty(0, 3))
    fusion.add(grid, where.numpy())
    assert_close(fusion.read(where.view(-1, 3)), out)
    assert fusion.read(torch.empty(0, 3)).probs.shape == (0, 4)


def test_with_a_memory_an_endless_drive_stays_small_and_keeps_the_latest_views():
    fusion, sizes, street = Fusion(1.0, memory=3), [], torch.arange(100.0)[:, None].expand(-1, 3)
    for frame in range(40):
        fusion.add(random_view(100), street + 100 * frame)
        sizes.append(len(fusion))
        seen = fusion.read(100 * torch.arange(frame + 1.0)[:, None].expand(-1, 3)).trust > 0
        assert seen[-3:].all() and not seen[:-6].any()
    assert max(sizes) == 600


@pytest.mark.parametrize(
    ("voxel", "where", "message"),
    [
        (None, torch.randn(5, 3), r"Fusion\(voxel="),
        (0.2, torch.arange(5), r"Fusion\(\) with no voxel"),
        (0.2, torch.randn(4, 3), r"4 places.*\(5, 4\).*take"),
        (0.2, UTM.float().expand(5, 3), "Keep them in float64"),
    ],
)
def test_bad_positions_are_named_and_add_nothing(voxel, where, message):
    fusion = Fusion(voxel)
    with pytest.raises(ValueError, match=message):
        fusion.add(random_view(5), where)
    with pytest.raises(ValueError, match=r"Call add"):
        fusion.read(where)
