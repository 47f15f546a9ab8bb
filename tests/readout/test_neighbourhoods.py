import pytest
import torch
from torch.testing import assert_close

from gmm_nig.formulas import STAGGER, VOXELS, WINDOWS
from gmm_nig.kernels import means_at
from gmm_nig.kernels.plain import neighbourhoods
from gmm_nig.support.layout import Layout

CELLS = 1 / torch.tensor(VOXELS)


def neighbourhood_means(values, real, layout):
    return neighbourhoods.means(values, real, layout, CELLS)


def brute_force(values, real, together):
    weights = (together & real).double()
    return (weights @ values.double() / weights.sum(1, keepdim=True)).float()


def test_voxels_hold_the_real_points_of_their_own_scan():
    values, coords, scans = torch.rand(400, 3), 2 * torch.randn(400, 3), torch.randint(3, (400,))
    real = torch.rand(400) < 0.8
    means = neighbourhood_means(values, real, Layout.of(values, 7 * scans - 5, coords))
    for mean, size, offset in zip(means, VOXELS, STAGGER, strict=True):
        cells = (coords.double() / size + offset).floor()
        together = (cells[:, None] == cells).all(2) & (scans[:, None] == scans)
        assert_close(mean[real], brute_force(values, real, together)[real])
    assert not torch.allclose(means[1][real], values[real])


@pytest.mark.parametrize("origin", [(500_001.0, 5_400_002.0, 310.0), (-98_304.0, 98_304.0, 0.0)])
def test_map_coordinates_keep_their_voxels(origin):
    """UTM, and a scan that lies across the point at which voxel numbers repeat."""
    coords = (torch.randint(-30, 30, (400, 3)).double() + 0.5) / 10 + torch.tensor(origin).double()
    logits, real = torch.randn(400, 3), torch.ones(400).bool()
    layout = Layout.of(logits, coords=coords)
    plain = neighbourhood_means(logits.softmax(1), real, layout)
    fused = means_at(logits, real[:3], torch.arange(400), layout, CELLS)[..., :-1]
    for scale, (size, offset) in enumerate(zip(VOXELS, STAGGER, strict=True)):
        cells = (coords / size + offset).floor()
        expected = brute_force(logits.softmax(1), real, (cells[:, None] == cells).all(2))
        assert_close(plain[scale], expected)
        assert_close(fused[:, scale], expected)


@pytest.mark.parametrize("shape", [(2, 9, 25), (2, 4, 5, 6)])
def test_windows_hold_the_real_pixels_of_their_own_image(shape):
    places = torch.cartesian_prod(*map(torch.arange, shape))
    values, real = torch.rand(len(places), 3), torch.rand(len(places)) < 0.8
    means = neighbourhood_means(values, real, Layout(shape, 2))
    gaps = (places[:, None] - places).abs()
    for mean, size in zip(means, WINDOWS, strict=True):
        together = (gaps[..., 0] == 0) & (gaps[..., 1:] <= size // 2).all(2)
        assert_close(mean[real], brute_force(values, real, together)[real])


@pytest.mark.parametrize("shape", [(12,), (2, 6), (12, 1, 1), (2, 6, 1), (2, 1, 6)])
def test_bare_points_and_tokens_are_their_own_neighbourhoods(shape):
    values = torch.rand(12, 3)
    for mean in neighbourhood_means(values, torch.ones(12).bool(), Layout(shape, 1)):
        assert torch.equal(mean, values)
