"""segmentation_models_pytorch's U-Net, whose classifier is a 3×3 convolution on 16 features.

The head is trained in the classifier's place, with its own loss. `# +` marks the added lines.
"""

import sys

import segmentation_models_pytorch as smp
import streets
import torch
from torch.utils.data import DataLoader

import gmm_nig  # +


def main(folder=None):
    data = streets.images(folder)
    model = smp.Unet("resnet18", encoder_weights=None, classes=streets.CLASSES)
    uq = gmm_nig.replace_classifier(model, ignore_index=255)  # +
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)

    for _ in range(16):
        for image, labels in DataLoader(data[:4], batch_size=2, shuffle=True):
            model(image)
            loss = uq.loss(labels)  # +
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    uq.calibrate(DataLoader(data[4:7]))  # +
    image, labels = (part[None] for part in data[7])
    out = uq.predict(image)  # +
    return out, labels


if __name__ == "__main__":
    streets.show(*main(*sys.argv[1:]))
