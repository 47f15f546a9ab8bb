import math

import numpy as np
import pytest
import torch

from gmm_nig.lidar.datasets import find_scans
from gmm_nig.lidar.knn import refine
from gmm_nig.lidar.projection import Sensor, project
from gmm_nig.lidar.samples import AugmentedImages, Images

SENSOR = Sensor(height=8, width=16)


def cloud(count=400):
    return torch.cat([torch.randn(count, 3) * torch.tensor([3, 3, 0.7]), torch.rand(count, 1)], 1)


def test_projection_against_a_loop():
    points = cloud()
    view, shown = project(points, SENSOR), {}
    for index, (x, y, z, intensity) in enumerate(points.tolist()):
        distance = math.hypot(x, y, z)
        column = min(int(16 * (1 - math.atan2(y, x) / math.pi) / 2), 15)
        row = min(max(int(8 * (1 - (math.degrees(math.asin(z / distance)) + 25) / 28)), 0), 7)
        assert view.pixel[index] == row * 16 + column
        shown.setdefault((row, column), []).append((distance, x, y, z, intensity))
    expected = np.zeros((5, 8, 16))
    for (row, column), rivals in shown.items():
        expected[:, row, column] = np.subtract(min(rivals), SENSOR.mean) / SENSOR.std
    np.testing.assert_allclose(view.image, expected, atol=1e-5)


def test_point_zero_is_shown():
    view = project(torch.tensor([[5.0, 0, 0, 0.5]]), SENSOR)
    assert view.to_pixels(torch.tensor([7])).sum() == 7
    assert view.image.any()


def test_bad_points_keep_their_place_and_change_nothing():
    points = cloud()
    bad = torch.tensor([[0, 0, 0, 0], [math.nan, 1, 1, 0], [1, math.inf, 1, 0], [1e30, 0, 0, 0]])
    bad = torch.cat([bad, torch.tensor([[0.01, 0, 0, math.nan]])])
    clean, dirty = project(points, SENSOR), project(torch.cat([bad, points, points]), SENSOR)
    assert torch.equal(dirty.image, clean.image)
    assert dirty.pixel[:5].tolist() == [-1] * 5 and dirty.pixel[5:].min() >= 0
    values = torch.rand(3, 8, 16)
    expected = torch.cat([torch.full((5, 3), -1), clean.to_points(values).repeat(2, 1)])
    assert torch.equal(dirty.to_points(values, invalid=-1), expected)


def test_the_grid_gives_a_mask_and_coordinates():
    points = cloud(40)
    view = project(points, SENSOR)
    assert torch.equal(view.filled, view.image.any(0))
    mean, std = torch.tensor([SENSOR.mean, SENSOR.std])[:, 1:4, None, None]
    expected = (view.image[1:4] * std + mean) * view.filled
    torch.testing.assert_close(view.to_pixels(points[:, :3]), expected)


def test_no_points_and_wrong_shapes():
    view = project(torch.empty(0, 4), SENSOR)
    assert not view.image.any()
    assert view.to_points(torch.rand(3, 8, 16)).shape == (0, 3)
    with pytest.raises(ValueError, match="resize"):
        view.to_points(torch.rand(16, 8))
    with pytest.raises(ValueError, match=r"\(N, 4\)"):
        project(torch.rand(9, 5), SENSOR)


def test_knn_against_a_loop():
    view, values = project(cloud(), SENSOR), torch.rand(3, 8, 16)
    offsets = [(down, across) for down in range(-2, 3) for across in range(-2, 3)]
    total = sum(math.exp(-(down**2 + across**2) / 2) for down, across in offsets)
    for pixel, own, got in zip(view.pixel.tolist(), view.range, refine(view, values), strict=True):
        near = []
        for down, across in offsets:
            row, column = pixel // 16 + down, (pixel + across) % 16
            if 0 <= row < 8 and view.winner[row, column] >= 0:
                gap = abs(view.range[view.winner[row, column]] - own) if down or across else 0
                near.append(
                    (gap * (1 - math.exp(-(down**2 + across**2) / 2) / total), row, column)
                )
        chosen = [values[:, row, column] for gap, row, column in sorted(near)[:5] if gap <= 1]
        torch.testing.assert_close(got, torch.stack(chosen).mean(0))


def test_knn_recovers_hidden_points_of_a_real_scan(real_data):
    scan = find_scans(real_data / "semantickitti", "00")[0]
    view, labels = project(scan.points(), Sensor()), scan.labels()
    pixels = view.to_pixels(labels)
    hidden = view.range - view.to_points(view.to_pixels(view.range)) > 1
    one_hot = torch.eye(20)[pixels].movedim(-1, 0)
    plain, refined = view.to_points(pixels) == labels, refine(view, one_hot).argmax(1) == labels
    assert plain.float().mean() > 0.95
    assert refined[hidden].float().mean() > plain[hidden].float().mean() + 0.1


def test_a_crop_is_a_sector_of_the_whole_image(streets):
    scans, sensor = find_scans(streets, "00"), Sensor(width=64)
    whole = torch.cat([(pair := Images(scans, sensor)[0])[0], pair[1][None]])
    for index in range(8):
        image, labels = AugmentedImages(scans, sensor, 32, 0, augment=False)[index]
        crop = torch.cat([image, labels[None]])
        assert any(torch.allclose(whole.roll(n, -1)[..., :32], crop) for n in range(64))


def test_augmentation_is_repeatable_and_keeps_labels_on_their_points(streets):
    scans, sensor = find_scans(streets), Sensor(width=64)
    samples = AugmentedImages(scans, sensor, 64, seed=0)
    image, labels = samples[3]
    assert torch.equal(image, samples[3][0])
    assert not torch.equal(image, AugmentedImages(scans, sensor, 64, seed=1)[3][0])
    road = image[3][labels == scans[0].benchmark.names.index("road") - 1]
    assert (road * sensor.std[3] + sensor.mean[3] + 1.73).abs().max() < 0.2
