"""torchvision's DeepLabV3, trained as usual and given uncertainty afterwards.

The auxiliary head gives the same classes, so the classifier is named. `# +` marks the added lines.
"""

import sys

import streets
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

import gmm_nig  # +


def main(folder=None):
    data = streets.images(folder)
    model = deeplabv3_mobilenet_v3_large(
        weights_backbone=None, num_classes=streets.CLASSES, aux_loss=True
    )
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.5  # the default of 0.01 needs hundreds of steps
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(8):
        for image, labels in DataLoader(data[:4], batch_size=4):
            losses = {
                k: F.cross_entropy(v, labels, ignore_index=255) for k, v in model(image).items()
            }
            optimizer.zero_grad()
            (losses["out"] + 0.5 * losses["aux"]).backward()
            optimizer.step()

    image, labels = (part[None] for part in data[7])
    uq = gmm_nig.wrap(model, "classifier", ignore_index=255)  # +
    print(uq.fit(DataLoader(data[:4]), calibration=DataLoader(data[4:7])))  # +
    out = uq.predict(image).resize(image.shape[2:])  # +
    return out, labels


if __name__ == "__main__":
    streets.show(*main(*sys.argv[1:]))
