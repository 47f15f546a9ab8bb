"""The search for the classifier gives the right layer or an error, and never a wrong layer.

Tests named `torchvision_env` run from `make hosts`. Models are built without weights.
"""

import re
from functools import partial

import pytest
import torch
from torch import nn

from gmm_nig.attach.finding import find_classifier
from gmm_nig.lidar.backbones import BACKBONES

conv = partial(nn.Conv2d, kernel_size=1)


@pytest.fixture(autouse=True)
def weightless():
    with torch.device("meta"):
        yield


def block(**children):
    return nn.ModuleDict(children)


def found(model, name=None):
    layer = find_classifier(model, name)
    return next(path for path, module in model.named_modules() if module is layer)


def listed(model, name=None, match="one clear final classifier"):
    with pytest.raises(ValueError, match=match) as error:
        find_classifier(model, name)
    return re.findall(r"'([\w.]*)' \(", str(error.value))


def transformer(*widths):
    """Ends as PTv3 does. Nothing takes the width of `qkv`, and no norm follows `fc2`."""
    return nn.ModuleList(
        block(
            attn=block(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width)),
            mlp=block(fc1=nn.Linear(width, 4 * width), fc2=nn.Linear(4 * width, width)),
        )
        for width in widths
    )


# Class counts that are also the input's, a hidden or the features' width are the hard cases.
@pytest.mark.parametrize("classes", [5, 19, 32, 64])
@pytest.mark.parametrize("name", BACKBONES)
def test_lidar_backbones(name, classes):
    assert found(BACKBONES[name](num_classes=classes)) == "classifier"


@pytest.mark.parametrize("classes", [3, 19, 32, 256])
def test_segformer(classes):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=classes))
    assert found(model) == found(block(net=model)).removeprefix("net.") == "decode_head.classifier"
    assert listed(model.segformer, match="features=")


@pytest.mark.parametrize("classes", [19, 256])
def test_upernet(classes):
    from transformers import UperNetConfig, UperNetForSemanticSegmentation

    model = UperNetForSemanticSegmentation(UperNetConfig(num_labels=classes))
    assert listed(model) == ["decode_head.classifier", "auxiliary_head.classifier"]
    model.auxiliary_head = None
    if classes == 256:  # the input width of a layer that is declared after the classifier
        assert listed(model) == ["decode_head.classifier"]
    else:
        assert found(model) == found(model, "decode_head") == "decode_head.classifier"


@pytest.mark.parametrize("classes", [16, 20, 200])
def test_classifier_declared_before_its_backbone(classes):
    model = block(seg_head=nn.Linear(64, classes), backbone=transformer(32, 128, 64))
    assert found(model) == "seg_head"
    assert listed(model.backbone, match="features=")


def test_classifier_declared_first_with_a_hidden_width_is_listed():
    assert "seg_head" in listed(block(seg_head=nn.Linear(64, 32), backbone=transformer(32, 64)))


def test_classifier_with_a_plain_name_after_attention():
    assert found(block(unet=transformer(64, 32), linear=nn.Linear(32, 19))) == "linear"


@pytest.mark.parametrize("classes", [3, 16, 19])
@pytest.mark.parametrize("main", ["linear", "segmentation_head"])
def test_a_better_named_second_task_does_not_win(main, classes):
    body = nn.Sequential(conv(3, 16), nn.BatchNorm2d(16), conv(16, 32))
    model = block(body=body, **{main: conv(32, classes)}, classification_head=nn.Linear(32, 4))
    assert listed(model) == [main, "classification_head"]


def test_auxiliary_head_is_listed_however_deep():
    body = block(stage=block(side=conv(8, 5), down=conv(8, 32)))
    assert listed(block(body=body, classifier=conv(32, 5))) == ["body.stage.side", "classifier"]


def test_a_layer_that_cannot_take_the_head_does_not_pass_it_on():
    last, cause = partial(nn.ConvTranspose2d, 16, 20, 2), "plain convolution.*features="
    encoder = block(down=conv(3, 16), output_conv=conv(16, 20))
    model = block(encoder=encoder, decoder=block(output_conv=last()))
    assert listed(model) == ["encoder.output_conv", "decoder.output_conv"]
    assert listed(model, "decoder", cause) == ["decoder.output_conv"]


def test_a_gate_at_the_end_of_a_stage_is_no_rival():
    gate = block(fc=nn.Sequential(nn.Linear(128, 8), nn.Linear(8, 128)))
    stage = nn.Sequential(block(conv=conv(32, 128), gate=gate))
    assert found(block(stem=conv(3, 32), stage=stage, classifier=conv(256, 11))) == "classifier"


def test_a_residual_unit_from_the_classes_to_the_classes():
    up = nn.Sequential(nn.ConvTranspose2d(8, 3, 2), block(unit=block(conv=conv(3, 3))))
    assert found(block(model=nn.Sequential(conv(1, 8), up))) == "model.1.1.unit.conv"


def test_a_named_layer_is_taken_as_it_is():
    model = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 512), nn.Linear(512, 4))
    assert [found(model, name) for name in (None, "1", model[0])] == ["2", "1", "0"]
    assert listed(model, "head", match="Expected a submodule") == ["2"]
    assert listed(nn.ReLU(), match="features=") == []


SMP = "Unet UnetPlusPlus MAnet Linknet FPN PSPNet PAN DeepLabV3 DeepLabV3Plus UPerNet Segformer"


@pytest.mark.parametrize("classes", [3, 16])
@pytest.mark.parametrize("decoder", SMP.split())
def test_torchvision_env_smp(decoder, classes):
    smp = pytest.importorskip("segmentation_models_pytorch")
    build = partial(getattr(smp, decoder), "resnet18", encoder_weights=None)
    assert found(build(classes=classes)) == "segmentation_head.0"
    two_tasks = build(classes=classes, aux_params={"classes": 4})
    assert listed(two_tasks) == ["segmentation_head.0", "classification_head.3"]
    assert found(build(classes=1)) == "segmentation_head.0"


@pytest.mark.parametrize("classes", [21, 256])
@pytest.mark.parametrize("name", ["deeplabv3_mobilenet_v3_large", "fcn_resnet50"])
def test_torchvision_env_deeplab_and_fcn(name, classes):
    models = pytest.importorskip("torchvision.models.segmentation")
    model = getattr(models, name)(weights_backbone=None, num_classes=classes, aux_loss=True)
    assert listed(model) == ["classifier.4", "aux_classifier.4"]
    assert found(model, "classifier") == "classifier.4"
    model.aux_classifier = None
    assert found(model) == "classifier.4"


def test_torchvision_env_lraspp_sums_two_layers():
    models = pytest.importorskip("torchvision.models.segmentation")
    model = models.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=16)
    assert listed(model) == ["classifier.low_classifier", "classifier.high_classifier"]
