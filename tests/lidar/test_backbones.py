import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from gmm_nig.lidar.backbones import BACKBONES, RangeViT, SalsaNext


@pytest.fixture(scope="module", params=BACKBONES)
def model(request):
    torch.manual_seed(0)
    return BACKBONES[request.param](in_channels=4, num_classes=7, dropout=0.2)


def without_projection(kind, **options):
    """The network as its authors end it, with the classifier straight on the decoder."""
    with torch.device("meta"):
        model = kind(**options)
        model.classifier = nn.Conv2d(
            model.projection[0].in_channels, model.classifier.out_channels, 1
        )
    model.projection = nn.Identity()
    return model


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_salsanext_has_the_original_size_and_cost():
    model = without_projection(SalsaNext)
    with FlopCounterMode(display=False) as counter:
        model(torch.empty(1, 5, 64, 2048, device="meta"))
    assert size(model) == 6_711_572
    assert counter.get_total_flops() / 1e9 == pytest.approx(124.6, abs=0.05)


@pytest.mark.parametrize(
    ("options", "original"),
    [({}, 23_400_532), ({"num_classes": 17, "width": 256, "window": (32, 384)}, 25_708_753)],
)
def test_rangevit_has_the_original_size(options, original):
    # The original adds a learned position to its learned class token; one vector does for both.
    assert size(without_projection(RangeViT, **options)) + 384 == original


@pytest.mark.parametrize("name", BACKBONES)
def test_whole_scans_fit(name):
    with torch.device("meta"), torch.no_grad():
        model = BACKBONES[name]().eval()
        for rows in 64, 32:
            assert model(torch.empty(1, 5, rows, 1024)).shape == (1, 20, rows, 1024)


@pytest.mark.parametrize("shape", [(16, 16), (7, 21)])
def test_logits_come_from_one_call_on_64_features_and_train_everything(model, shape):
    calls = []
    model.train().zero_grad()
    with model.classifier.register_forward_hook(lambda _, x, y: calls.append((x[0], y))):
        logits = model(torch.randn(2, 4, *shape))
    [(features, output)] = calls
    assert output is logits and logits.shape == (2, 7, *shape)
    assert features.shape == (2, 64, *shape)
    logits.square().mean().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


@torch.no_grad()
def test_inference_is_per_scan_and_varies_only_with_dropout_on(model):
    image = torch.randn(2, 4, 8, 16)
    assert_close(model.eval()(image)[1:], model(image[1:]))
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout2d):
            module.train()
    assert not torch.allclose(model(image), model(image))


@torch.no_grad()
def test_rangevit_averages_overlapping_windows():
    model, image = RangeViT(width=8, window=(4, 24)).eval(), torch.randn(2, 5, 4, 40)
    model.projection = model.classifier = nn.Identity()
    left, right = model(image[..., :24]), model(image[..., 16:])
    overlap = (left[..., 16:] + right[..., :8]) / 2
    assert_close(model(image), torch.cat([left[..., :16], overlap, right[..., 8:]], 3))
